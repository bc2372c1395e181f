//! The files that each release wrote still give the answers that they gave then.

mod shared_data {
    use std::fs;
    use std::path::{Path, PathBuf};

    use ptero_tests::{Run, Sandbox, inputs};
    use serde_json::Value;

    fn entries(folder: &Path) -> Vec<PathBuf> {
        let entries: Vec<_> = (folder.read_dir().unwrap())
            .map(|entry| entry.unwrap().path())
            .collect();
        assert!(!entries.is_empty(), "{} is empty", folder.display());
        entries
    }

    #[test]
    #[ignore = "needs the shared data and the QNN SDK"]
    fn every_released_program_opens_and_gives_its_expected_values() {
        let releases = entries(&inputs::shared_data().join("released"));
        for release in releases.iter().filter(|it| it.is_dir()) {
            let sandbox = Sandbox::with_sdk();
            for file in entries(release) {
                // A copy that can be written, as a command may save its state again.
                let name = file.file_name().unwrap().to_str().unwrap();
                sandbox.write(name, fs::read(&file).unwrap());
            }
            for name in sandbox.names().iter().filter(|it| it.ends_with(".pte")) {
                let mut inspect = sandbox.ptero_run("inspect --json");
                let facts = inspect.arg(name).succeeds().json();
                assert_eq!(facts["problems"], Value::Array(vec![]), "{name}");
            }
            let cases = sandbox.read_json("expected.json");
            assert!(!cases.as_array().unwrap().is_empty());
            for case in cases.as_array().unwrap() {
                check(&sandbox, case);
            }
        }
    }

    fn check(sandbox: &Sandbox, case: &Value) {
        let strings = |key| serde_json::from_value::<Vec<String>>(case[key].clone()).unwrap();
        let arguments = strings("arguments");
        let mut command = sandbox.ptero_run("");
        let printed = command.args(&arguments).arg("--json").succeeds().json();
        for key in strings("keys") {
            assert!(printed.get(&key).is_some(), "{arguments:?} lacks {key}");
        }
        for (key, value) in case["values"].as_object().unwrap() {
            assert_eq!(&printed[key], value, "{key} of {arguments:?}");
        }
    }
}
