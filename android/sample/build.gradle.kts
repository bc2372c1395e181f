plugins {
    // It compiles Kotlin itself, with the version of the plugin below.
    id("com.android.application") version "9.2.1"
    id("org.jetbrains.kotlin.plugin.compose") version "2.4.0"
}

android {
    namespace = "dev.ptero.sample"
    compileSdk = 36
    defaultConfig {
        minSdk = 30
        targetSdk = 36
        ndk.abiFilters += "arm64-v8a"
    }
    buildFeatures.compose = true
    // Qualcomm's libraries are known to work as files of their own.
    packaging.jniLibs.useLegacyPackaging = true
}

dependencies {
    implementation("dev.ptero:ptero-android:0.1.0")
    if (file("../../target/maven/dev/ptero/ptero-android-npu").exists()) {
        implementation("dev.ptero:ptero-android-npu:0.1.0")
    } else {
        logger.warn("The app will run only twins. For the NPU, run `cargo xtask aar --accept-qnn-license`.")
    }
    implementation(platform("androidx.compose:compose-bom:2026.03.00"))
    implementation("androidx.compose.material3:material3")
    implementation("androidx.activity:activity-compose:1.13.0")
    implementation("androidx.lifecycle:lifecycle-viewmodel-ktx:2.10.0")
}
