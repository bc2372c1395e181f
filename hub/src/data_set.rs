//! Finds the files of one split of a data set, as the `datasets` library does.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use glob::{MatchOptions, Pattern};
use ptero_problem::{Problem, problem};
use serde::Deserialize;
use serde_json::Value;

use crate::repo::Kind;
use crate::{Error, Hub, Progress, Repo, RepoId};

const WIKITEXT: &str = "Salesforce/wikitext";
const WIKITEXT_CONFIG: &str = "wikitext-2-raw-v1";
/// The formats that can be read, the preferred one first. All but Parquet may be gzipped.
const EXTENSIONS: [&str; 7] = ["parquet", "jsonl", "ndjson", "json", "csv", "tsv", "txt"];
const METADATA_FILES: [&str; 4] = [
    "config.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
];
/// The words in a path that name each standard split.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// A data set on the hub, and perhaps one of its configurations and splits.
#[derive(Clone, Debug)]
pub struct DataSetId {
    repo: RepoId,
    config: Option<String>,
    split: Option<String>,
}

impl DataSetId {
    /// Reads `owner/name[@revision][:configuration[:split]]`. `wikitext` is short for WikiText-2.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("hf://datasets/").unwrap_or(text);
        let mut parts = text.splitn(3, ':');
        let repo = match parts.next()? {
            "wikitext" => RepoId::parse(WIKITEXT)?,
            other => RepoId::parse(other)?,
        };
        let mut next = || parts.next().filter(|it| !it.is_empty()).map(String::from);
        let usual = (repo.model() == WIKITEXT).then(|| WIKITEXT_CONFIG.into());
        Some(Self {
            config: next().or(usual),
            split: next(),
            repo: repo.of_kind(Kind::DataSet),
        })
    }
}

/// One split of one configuration. It shows as an id that names both.
pub struct DataSet {
    repo: Repo,
    config: String,
    split: String,
    files: Vec<String>,
}

/// The part of the hub's description that says where the data lies.
#[derive(Deserialize)]
struct Description {
    siblings: Vec<Sibling>,
    #[serde(default, rename = "cardData")]
    card: Value,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The splits in their order, each with its files.
type Splits = Vec<(String, Vec<String>)>;

impl DataSet {
    /// Without a split in `id`, the first of `usual_splits` that begins a split's name is taken.
    pub fn open(hub: &Hub, id: &DataSetId, usual_splits: &[&str]) -> Result<Self, Error> {
        let repo = Repo::open(hub, id.repo.clone())?;
        let unusable = |reason| Error::DataSet {
            id: id.repo.to_string(),
            reason: Box::new(reason),
        };
        let description: Description = serde_json::from_slice(&repo.description()?)
            .map_err(|error| unusable(problem!("has no readable list of files ({error})")))?;
        let (config, splits) = description.splits(id.config.as_deref()).map_err(unusable)?;
        let starting_with = |usual: &&str| {
            let exact = splits.iter().find(|it| it.0 == *usual);
            exact.or_else(|| splits.iter().find(|it| it.0.starts_with(usual)))
        };
        let chosen = match (&id.split, &splits[..]) {
            (_, []) => {
                return Err(unusable(problem!(
                    "has no Parquet, JSON, CSV or text files";
                    "if a script makes it, the hub's converted copy is ",
                    id.repo.model(), "@refs/convert/parquet"
                )));
            }
            (Some(wanted), _) => splits.iter().find(|it| it.0 == *wanted),
            (None, [only]) => Some(only),
            (None, _) => usual_splits.iter().find_map(starting_with),
        };
        let (split, files) = chosen.cloned().ok_or_else(|| {
            let names = splits.iter().map(|it| it.0.as_str());
            let form = format!("{}:{config}:SPLIT", id.repo);
            unusable(choice("split", id.split.as_deref(), names, &form))
        })?;
        Ok(Self {
            repo,
            config,
            split,
            files,
        })
    }

    /// Why only cached files can be had, if that is so.
    pub fn offline_reason(&self) -> Option<&str> {
        self.repo.offline_reason()
    }

    /// The split's files, each downloaded when it is asked for.
    pub fn files(&self, progress: Progress) -> impl Iterator<Item = Result<PathBuf, Error>> {
        self.files.iter().map(move |name| {
            let path = self
                .repo
                .file(name, progress)?
                .ok_or_else(|| Error::DataSet {
                    id: self.repo.id().to_string(),
                    reason: Box::new(match self.offline_reason() {
                        Some(reason) => problem!("has no {name} in the cache, and {reason}"),
                        None => problem!("lists {name}, which the hub does not have"),
                    }),
                })?;
            self.repo.keep_for_offline_use()?;
            Ok(path)
        })
    }
}

impl fmt::Display for DataSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.repo.id(), self.config, self.split)
    }
}

impl Description {
    /// The configuration's name and its splits. The error fits after the data set's id.
    fn splits(&self, wanted: Option<&str>) -> Result<(String, Splits), Problem> {
        let mut files: Vec<&str> = self.siblings.iter().map(|it| &*it.rfilename).collect();
        files.retain(|file| format_of(file).is_some());
        files.sort_unstable();
        let under = |folder: &str| -> Vec<&str> {
            let prefix = format!("{}/", folder.trim_end_matches('/'));
            let inside = files.iter().filter(|it| it.starts_with(&prefix));
            inside.copied().collect()
        };
        let Some(configs) = self.card["configs"].as_array().filter(|it| !it.is_empty()) else {
            let name = wanted.unwrap_or("default");
            let own = under(name);
            if own.is_empty() && name != "default" {
                let folders = files.iter().filter_map(|it| Some(it.split_once('/')?.0));
                let names = folders.chain(["default"]).collect::<BTreeSet<_>>();
                return Err(choice("configuration", wanted, names, "ID:CONFIGURATION"));
            }
            let splits = by_name(if own.is_empty() { &files } else { &own });
            return Ok((name.into(), splits));
        };

        fn name_of(config: &Value) -> &str {
            config["config_name"].as_str().unwrap_or("default")
        }
        let named = |name| configs.iter().find(|&config| name_of(config) == name);
        let config = match (wanted, &configs[..]) {
            (Some(name), _) => named(name),
            (None, [only]) => Some(only),
            (None, _) => (configs.iter().find(|it| it["default"] == true)).or(named("default")),
        };
        let names = configs.iter().map(name_of);
        let config =
            config.ok_or_else(|| choice("configuration", wanted, names, "ID:CONFIGURATION"))?;
        let folder = config["data_dir"].as_str();
        let matching = |patterns| matching(&files, folder, patterns);
        let mut splits = match &config["data_files"] {
            Value::Null => by_name(&folder.map_or_else(|| files.clone(), under)),
            Value::Array(entries) if entries.iter().all(Value::is_object) => (entries.iter())
                .map(|it| {
                    (
                        it["split"].as_str().unwrap_or("train").into(),
                        matching(&it["path"]),
                    )
                })
                .collect(),
            patterns => vec![("train".into(), matching(patterns))],
        };
        splits.retain(|(_, files)| !files.is_empty());
        Ok((name_of(config).into(), splits))
    }
}

/// The place of the file's format in [`EXTENSIONS`], if it holds data.
fn format_of(path: &str) -> Option<usize> {
    let name = path.rsplit('/').next()?;
    let (_, extension) = name.strip_suffix(".gz").unwrap_or(name).rsplit_once('.')?;
    let is_hidden = path.split('/').any(|part| part.starts_with('.'));
    let place = EXTENSIONS.iter().position(|&known| known == extension);
    place.filter(|_| !is_hidden && !METADATA_FILES.contains(&name))
}

/// The files that a pattern of the card, or a list of them, stands for.
fn matching(files: &[&str], folder: Option<&str>, patterns: &Value) -> Vec<String> {
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    let patterns = (patterns.as_array()).map_or(std::slice::from_ref(patterns), Vec::as_slice);
    let mut found = Vec::new();
    for pattern in patterns.iter().filter_map(Value::as_str) {
        let whole = format!("{}/{pattern}", folder.unwrap_or("."));
        let parts = whole.split('/').filter(|part| !matches!(*part, "" | "."));
        if let Ok(pattern) = Pattern::new(&parts.collect::<Vec<_>>().join("/")) {
            let matches = files.iter().filter(|it| pattern.matches_with(it, options));
            found.extend(matches.map(|it| it.to_string()));
        }
    }
    found
}

/// Splits by the words in the files' paths. With no such words, all files are for training.
fn by_name(files: &[&str]) -> Splits {
    let best = files.iter().filter_map(|it| format_of(it)).min();
    let files = || files.iter().filter(|it| format_of(it) == best);
    let with_any = |words: &[&str]| {
        let is_named = |path: &&&str| {
            let mut parts = path.split(|it: char| !it.is_alphabetic());
            parts.any(|part| words.contains(&part))
        };
        files().filter(is_named).map(|it| it.to_string()).collect()
    };
    let mut splits: Splits = SPLIT_WORDS
        .map(|(split, words)| (split.into(), with_any(words)))
        .into();
    if splits.iter().all(|(_, files)| files.is_empty()) {
        splits[0].1 = files().map(|it| it.to_string()).collect();
    }
    splits.retain(|(_, files)| !files.is_empty());
    splits
}

fn choice<'a>(
    what: &str,
    wanted: Option<&str>,
    names: impl IntoIterator<Item = &'a str>,
    form: &str,
) -> Problem {
    const SHOWN: usize = 20;
    let mut names: Vec<_> = names.into_iter().take(SHOWN + 1).collect();
    if let Some(last) = names.get_mut(SHOWN) {
        *last = "and more";
    }
    let lacking = wanted.map_or(format!("default {what}"), |it| format!("{what} `{it}`"));
    problem!("has no {lacking}"; "write {form} with one of ", names.join(", "))
}
