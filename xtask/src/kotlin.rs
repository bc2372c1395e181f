//! Compiles the Kotlin library and its tests. There is no Gradle, as neither needs Android's SDK.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::inputs::once;
use crate::workspace::{path_variable, root, shell, step, work_dir};

/// The oldest Kotlin that an app may use.
pub const LANGUAGE_VERSION: &str = "2.1";
const JAVA_RELEASE: &str = "11";
/// Where Debian's package junit4 has it.
const JUNIT: &str = "/usr/share/java/junit4.jar";
const LIBRARY: &str = "android/library/src/main/*.kt";
/// With the part of the sample app that needs no Android.
const TESTS: [&str; 4] = [
    "android/library/src/test/*.kt",
    "android/library/src/test/*.java",
    "android/sample/*Session.kt",
    "android/sample/*/Loading.kt",
];

pub struct Kotlin {
    home: PathBuf,
}

impl Kotlin {
    /// The installation whose `kotlinc` is on `PATH`.
    pub fn find() -> Result<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .filter_map(|folder| folder.join("kotlinc").canonicalize().ok())
            // In a conda environment, the one on `PATH` is a script that starts the real one.
            .flat_map(|kotlinc| ["..", "../libexec/kotlin"].map(|it| kotlinc.with_file_name(it)))
            .find(|home| home.join("lib/kotlin-stdlib.jar").is_file())
            .map(|home| Self { home })
            .context("there is no kotlinc on PATH; install a JDK and Kotlin 2.1 or later, such as conda-forge's `kotlin`")
    }

    pub fn compiler(&self) -> PathBuf {
        self.home.join("bin/kotlinc")
    }

    /// The library's classes, as a jar.
    pub fn library(&self) -> Result<PathBuf> {
        let (folder, (sources, text)) = (work_dir().join("kotlin-library"), sources(&[LIBRARY])?);
        let jar = folder.join("classes.jar");
        once(&folder, &text, |sh| {
            let compile = self.kotlinc(sh, &self.runtime())?.args(&sources);
            let compile = compile.args(["-Xexplicit-api=strict", "-module-name", "ptero", "-d"]);
            step("compile the Kotlin library", || compile.arg(&jar).run())
        })?;
        Ok(jar)
    }

    /// Compiles the tests, and returns the class path to run them with.
    pub fn test_classpath(&self) -> Result<OsString> {
        let (library, folder) = (self.library()?, work_dir().join("kotlin-tests"));
        let junit = path_variable("PTERO_JUNIT").unwrap_or(JUNIT.into());
        anyhow::ensure!(
            junit.is_file(),
            "there is no {}; install JUnit 4 (junit4 on Debian), or name its jar in PTERO_JUNIT",
            junit.display()
        );
        let jars = [&self.runtime()[..], &[library.clone(), junit]].concat();
        let classpath = env::join_paths(jars.iter().chain([&folder]))?;
        let (files, text) = sources(&TESTS)?;
        once(&folder, &(text + &sources(&[LIBRARY])?.1), |sh| {
            let friend = format!("-Xfriend-paths={}", library.display());
            let compile = self.kotlinc(sh, &jars)?.args(&files).arg(friend).arg("-d");
            step("compile the Kotlin tests", || compile.arg(&folder).run())?;
            let java = files
                .iter()
                .filter(|it| it.extension() == Some("java".as_ref()));
            let javac = cmd!(
                sh,
                "javac --release {JAVA_RELEASE} -Werror -cp {classpath} -d {folder}"
            );
            Ok(javac.args(java).run()?)
        })?;
        Ok(classpath)
    }

    fn runtime(&self) -> [PathBuf; 2] {
        ["kotlin-stdlib", "kotlinx-coroutines-core-jvm"]
            .map(|it| self.home.join(format!("lib/{it}.jar")))
    }

    fn kotlinc<'a>(&self, sh: &'a Shell, jars: &[PathBuf]) -> Result<Cmd<'a>> {
        let (kotlinc, classpath) = (self.compiler(), env::join_paths(jars)?);
        Ok(cmd!(
            sh,
            "{kotlinc} -Werror -cp {classpath} -Xjdk-release={JAVA_RELEASE}"
        )
        .args([
            "-language-version",
            LANGUAGE_VERSION,
            "-api-version",
            LANGUAGE_VERSION,
        ])
        // A newer compiler warns of an old language version, which `-Werror` would make an error.
        .arg("-Xsuppress-version-warnings")
        // A compile ends before the JVM's optimizing compiler pays for itself.
        .arg("-J-XX:TieredStopAtLevel=1")
        .quiet())
    }
}

/// The files that match, and all their text, which tells whether they have changed.
fn sources(patterns: &[&str]) -> Result<(Vec<PathBuf>, String)> {
    let sh = shell()?;
    let names = cmd!(
        sh,
        "git ls-files --cached --others --exclude-standard {patterns...}"
    )
    .read()?;
    let files: Vec<_> = names.lines().map(|name| root().join(name)).collect();
    let texts = files.iter().map(|file| sh.read_file(file));
    let text = texts.collect::<Result<_, _>>()?;
    Ok((files, text))
}
