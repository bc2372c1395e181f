pluginManagement {
    repositories {
        google()
        mavenCentral()
    }
}

dependencyResolutionManagement {
    repositories {
        google()
        mavenCentral()
        // Where `cargo xtask aar` puts the library.
        maven(rootDir.resolve("../../target/maven"))
    }
}

rootProject.name = "ptero-sample"
