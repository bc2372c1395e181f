plugins {
    id("com.android.application") version "8.7.3"
    id("org.jetbrains.kotlin.android") version "2.1.0"
    id("org.jetbrains.kotlin.plugin.compose") version "2.1.0"
}

android {
    namespace = "dev.ptero.sample"
    compileSdk = 35
    defaultConfig {
        minSdk = 30
        targetSdk = 35
        ndk.abiFilters += "arm64-v8a"
    }
    buildFeatures.compose = true
}

kotlin.jvmToolchain(17)

dependencies {
    implementation("dev.ptero:ptero-android:0.1.0")
    implementation("androidx.activity:activity-compose:1.9.3")
    implementation("androidx.compose.material3:material3:1.3.1")
    implementation("androidx.lifecycle:lifecycle-viewmodel-ktx:2.8.7")
}
