//! The reports and recipes that each release wrote still parse, and lose nothing.

mod shared_data {
    use std::fs;
    use std::path::PathBuf;

    use ptero_export_llama::{Recipe, Report};
    use ptero_tests::inputs;
    use serde_json::Value;

    fn released(suffix: &str) -> Vec<PathBuf> {
        let releases = inputs::shared_data().join("released").read_dir().unwrap();
        let files: Vec<_> = (releases.map(|entry| entry.unwrap().path()))
            .filter(|release| release.is_dir())
            .flat_map(|release| release.read_dir().unwrap())
            .map(|entry| entry.unwrap().path())
            .filter(|file| file.to_string_lossy().ends_with(suffix))
            .collect();
        assert!(!files.is_empty(), "no release has a {suffix}");
        files
    }

    /// Objects may have gained keys since.
    fn assert_kept(then: &Value, now: &Value, place: &str) {
        match (then, now) {
            (Value::Object(then), Value::Object(now)) => {
                for (key, value) in then {
                    let place = format!("{place}.{key}");
                    let kept = now.get(key).unwrap_or_else(|| panic!("{place} is lost"));
                    assert_kept(value, kept, &place);
                }
            }
            (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
                for (index, (then, now)) in then.iter().zip(now).enumerate() {
                    assert_kept(then, now, &format!("{place}[{index}]"));
                }
            }
            _ => assert_eq!(then, now, "{place}"),
        }
    }

    #[test]
    #[ignore = "needs the shared data"]
    fn released_reports_parse_whole() {
        for file in released(".report.json") {
            let text = fs::read_to_string(&file).unwrap();
            let report: Report = serde_json::from_str(&text).unwrap();
            let [then, now] = [text, report.to_json()].map(|it| it.parse().unwrap());
            assert_kept(&then, &now, &file.to_string_lossy());
        }
    }

    #[test]
    #[ignore = "needs the shared data"]
    fn released_recipes_parse_whole() {
        for file in released(".toml") {
            let texts = [
                fs::read_to_string(&file).unwrap(),
                Recipe::from_file(&file).unwrap().to_toml(),
            ];
            let [then, now] = texts.map(|it| toml::from_str(&it).unwrap());
            assert_kept(&then, &now, &file.to_string_lossy());
        }
    }
}
