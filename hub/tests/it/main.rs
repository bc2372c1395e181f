//! The hub's client, against a server of the tests' own.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ptero_hub::{Checksum, Error, Hub, Repo, RepoId, Server};
use ptero_tests::{
    Family, Fault, LocalHub, Request, Run, Sandbox, TinyModel, assert_fails, edit_json, inputs,
};
use serde_json::json;

const FILES: [&str; 2] = ["config.json", "model.safetensors"];
const ID: &str = "maker/tiny-1.5";

fn quiet(_: &str, _: u64, _: u64) {}

fn open(hub: &Hub, id: &str) -> Result<Repo, Error> {
    Repo::open(hub, RepoId::parse(id).unwrap())
}

struct Setup {
    server: LocalHub,
    sandbox: Sandbox,
    commit: String,
}

impl Setup {
    fn new() -> Self {
        let (server, sandbox) = (LocalHub::start(), Sandbox::new());
        TinyModel::new(Family::Qwen3)
            .layers(1)
            .write_hugging_face(&sandbox.path("model"));
        let commit = server.publish(ID, &sandbox.path("model"));
        Self {
            server,
            sandbox,
            commit,
        }
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        let mut hub = Hub::from_variables(|name| match variables.iter().find(|it| it.0 == name) {
            Some((_, value)) => Some(value.into()),
            None if name == "HF_ENDPOINT" => Some(self.server.endpoint().into()),
            None => (name == "HOME").then(|| self.sandbox.home().into()),
        });
        hub.retry_pause = Duration::from_millis(1);
        hub
    }

    fn fetch(&self, id: &str, variables: &[(&str, &str)]) -> Result<Vec<Vec<u8>>, Error> {
        let repo = open(&self.hub(variables), id)?;
        let mut contents = Vec::new();
        for name in FILES {
            contents.push(fs::read(repo.file(name, &quiet)?.unwrap()).unwrap());
        }
        repo.keep_for_offline_use()?;
        Ok(contents)
    }

    fn published(&self) -> [Vec<u8>; 2] {
        FILES.map(|name| self.sandbox.read(&format!("model/{name}")))
    }

    #[track_caller]
    fn assert_fetches(&self, variables: &[(&str, &str)]) {
        assert!(self.fetch(ID, variables).unwrap() == self.published());
    }

    fn downloads_of_weights(&self) -> Vec<Request> {
        let mut requests = self.server.take_requests();
        requests.retain(|it| it.path.starts_with("/storage/"));
        requests
    }

    fn cached(&self, path: &str) -> PathBuf {
        let model = ".cache/huggingface/hub/models--maker--tiny-1.5";
        self.sandbox.home().join(model).join(path)
    }

    fn unfinished_blobs(&self) -> Vec<PathBuf> {
        let entries = self.cached("blobs").read_dir().unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some()).collect()
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_works_offline() {
    let setup = Setup::new();
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert_fails(setup.fetch(ID, &offline), &[ID, "HF_HUB_OFFLINE"]);
    assert!(setup.server.take_requests().is_empty());

    setup.assert_fetches(&[]);
    assert_eq!(setup.downloads_of_weights().len(), 1);
    setup.assert_fetches(&[]);
    assert_eq!(
        setup.server.take_requests().len(),
        1,
        "only the commit is asked for"
    );
    setup.assert_fetches(&offline);
    assert!(setup.server.take_requests().is_empty());
}

#[test]
fn progress_counts_up_to_the_size() {
    let setup = Setup::new();
    let heard = RefCell::new(Vec::new());
    let repo = open(&setup.hub(&[]), ID).unwrap();
    repo.file("model.safetensors", &|_, done, total| {
        heard.borrow_mut().push((done, total))
    })
    .unwrap();
    let size = setup.sandbox.read("model/model.safetensors").len() as u64;
    let heard = heard.into_inner();
    assert!(heard.is_sorted() && heard[0] == (0, size) && heard.ends_with(&[(size, size)]));
}

#[test]
fn the_newest_commit_is_used_unless_one_is_named() {
    let setup = Setup::new();
    let old = setup.fetch(ID, &[]).unwrap();
    let newer = TinyModel::new(Family::Qwen3).layers(1).seed(1);
    newer.write_hugging_face(&setup.sandbox.path("model"));
    setup.server.publish(ID, &setup.sandbox.path("model"));
    setup.assert_fetches(&[]);
    assert!(setup.fetch(&format!("{ID}@{}", setup.commit), &[]).unwrap() == old);
    setup.assert_fetches(&[("HF_HUB_OFFLINE", "1")]);
    assert_fails(
        setup.fetch(&format!("{ID}@v2"), &[]),
        &["no branch, tag or commit `v2`"],
    );
}

#[test]
fn a_failed_update_leaves_the_earlier_commit_for_offline_use() {
    let setup = Setup::new();
    let old = setup.fetch(ID, &[]).unwrap();
    let newer = TinyModel::new(Family::Qwen3).layers(1).seed(1);
    newer.write_hugging_face(&setup.sandbox.path("model"));
    setup.server.publish(ID, &setup.sandbox.path("model"));
    setup.server.inject([Fault::Corrupt]);
    assert_fails(setup.fetch(ID, &[]), &["damaged"]);
    assert!(setup.fetch(ID, &[("HF_HUB_OFFLINE", "1")]).unwrap() == old);
}

#[test]
fn a_missing_model_is_named() {
    let setup = Setup::new();
    assert_fails(
        setup.fetch("maker/tinny", &[]),
        &["maker/tinny", "spelling"],
    );
    assert!(!setup.sandbox.home().join(".cache").exists());
}

#[test]
fn a_gated_model_needs_the_token_which_only_the_hub_sees() {
    let setup = Setup::new();
    setup.server.gate(ID, "right");
    assert_fails(
        setup.fetch(ID, &[]),
        &["gated", "accept its terms", "set HF_TOKEN"],
    );
    assert_fails(
        setup.fetch(ID, &[("HF_TOKEN", "wrong")]),
        &["gated", "is valid"],
    );
    assert_fails(setup.fetch(ID, &[("HF_TOKEN", "a\nb")]), &["HF_TOKEN anew"]);

    setup.assert_fetches(&[("HF_TOKEN", "right")]);
    assert_eq!(setup.downloads_of_weights()[0].token, None);
    assert!(!format!("{:?}", setup.hub(&[("HF_TOKEN", "right")])).contains("right"));

    fs::create_dir(setup.sandbox.path("hf")).unwrap();
    setup.sandbox.write("hf/token", "right\r\n");
    setup.assert_fetches(&[("HF_HOME", setup.sandbox.path("hf").to_str().unwrap())]);
    assert!(
        setup
            .sandbox
            .path("hf/hub/models--maker--tiny-1.5/refs/main")
            .is_file()
    );
}

#[test]
fn a_cut_download_resumes_within_a_run_and_in_the_next() {
    let setup = Setup::new();
    setup
        .server
        .inject([Fault::CutAfter(1000), Fault::CutAfter(500)]);
    setup.server.inject([Fault::Status(503); 6]);
    assert_fails(
        setup.fetch(ID, &[]),
        &["model.safetensors", "503", "resumes"],
    );
    assert_eq!(setup.unfinished_blobs().len(), 1);
    setup.assert_fetches(&[]);
    let offsets: Vec<_> = setup
        .downloads_of_weights()
        .iter()
        .map(|it| it.offset)
        .collect();
    assert_eq!(offsets, [&[0, 1000][..], &[1500; 7]].concat());
    assert!(setup.unfinished_blobs().is_empty());
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_file() {
    let setup = Setup::new();
    setup
        .server
        .inject([Fault::CutAfter(1000), Fault::IgnoreRange]);
    setup.assert_fetches(&[]);
}

#[test]
fn a_damaged_download_is_discarded() {
    let setup = Setup::new();
    setup.server.inject([Fault::CutAfter(9000), Fault::Corrupt]);
    assert_fails(setup.fetch(ID, &[]), &["damaged", "SHA-256"]);
    assert!(setup.unfinished_blobs().is_empty());
    setup.assert_fetches(&[]);
}

#[test]
fn a_request_is_tried_six_times() {
    let setup = Setup::new();
    let troubles = [408, 429, 500, 504].map(Fault::Status);
    // The first look-up, and then the second.
    setup.server.inject_at_hub(troubles);
    (setup.server).inject_at_hub([Fault::HangUp, Fault::None, Fault::Status(502)]);
    setup.assert_fetches(&[]);

    let setup = Setup::new();
    setup.server.inject_at_hub([Fault::Status(503); 7]);
    let message = setup.fetch(ID, &[]).unwrap_err().to_string();
    assert!(message.contains("HTTP 503") && !message.contains("proxy"));
    assert_eq!(setup.server.take_requests().len(), 6);
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept_or_passed_on() {
    for (name, value) in [("retry-after", "1"), ("ratelimit", r#""api";r=0;t=1"#)] {
        let (setup, start) = (Setup::new(), Instant::now());
        (setup.server).inject_at_hub([Fault::StatusWith(429, name, value)]);
        setup.assert_fetches(&[]);
        assert!(start.elapsed() >= Duration::from_secs(1), "{name}");
    }
    let setup = Setup::new();
    let limit = Fault::StatusWith(429, "retry-after", "3600");
    setup.server.inject_at_hub([limit]);
    assert_fails(setup.fetch(ID, &[]), &["wait 3600 s", "HF_TOKEN"]);

    // A cached model is used at once.
    setup.assert_fetches(&[]);
    setup.server.take_requests();
    setup.server.inject_at_hub([Fault::Status(429)]);
    setup.assert_fetches(&[]);
    assert_eq!(setup.server.take_requests().len(), 1);
}

#[test]
fn a_small_file_is_held_to_its_git_hash_in_transit_and_in_the_cache() {
    let setup = Setup::new();
    setup.server.inject_at_hub([Fault::Corrupt]);
    assert_fails(setup.fetch(ID, &[]), &["config.json", "git hash"]);
    assert_eq!(setup.cached("blobs").read_dir().unwrap().count(), 0);

    setup.assert_fetches(&[]);
    let config = setup.cached(&format!("snapshots/{}/config.json", setup.commit));
    edit_json(&config, &json!({"rope_theta": 5}));
    let offline = setup.fetch(ID, &[("HF_HUB_OFFLINE", "1")]);
    assert_fails(offline, &["config.json", "git hash"]);
    setup.assert_fetches(&[]);
    assert!(fs::read(config).unwrap() == setup.sandbox.read("model/config.json"));
}

#[test]
fn damaged_weights_in_the_cache_are_caught_by_their_hash() {
    let setup = Setup::new();
    setup.assert_fetches(&[]);
    let link = setup.cached(&format!("snapshots/{}/model.safetensors", setup.commit));
    // The Python client moves large blobs to a shared store, under the name of another hash.
    let blob = link.canonicalize().unwrap();
    let shared = setup.cached("../blobs").join("a".repeat(64));
    fs::create_dir(shared.parent().unwrap()).unwrap();
    fs::rename(&blob, &shared).unwrap();
    std::os::unix::fs::symlink(&shared, &blob).unwrap();
    setup.assert_fetches(&[("HF_HUB_OFFLINE", "1")]);
    ptero_hub::verify_cached(&link).unwrap();

    let mut bytes = fs::read(&link).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&link, bytes).unwrap();
    let says = ["model.safetensors", "SHA-256", blob.to_str().unwrap()];
    assert_fails(ptero_hub::verify_cached(&link), &says);
    assert_fails(setup.fetch(ID, &[("HF_HUB_OFFLINE", "1")]), &says);
    setup.assert_fetches(&[]);
}

/// Saves the token `right` as `hf auth login` does, and returns `HF_HOME`.
fn log_in(setup: &Setup, expires_at: u64) -> String {
    fs::create_dir_all(setup.sandbox.path("hf")).unwrap();
    setup.sandbox.write("hf/token", "right");
    let stored = format!(
        "[old]\nhf_token = other\nexpires_at = 1\n\n\
         [oauth-me]\nhf_token = right\nrefresh_token = r\nexpires_at = {expires_at}\n"
    );
    setup.sandbox.write("hf/stored_tokens", stored);
    setup.sandbox.path("hf").display().to_string()
}

#[test]
fn no_token_is_sent_where_the_user_forbids_it() {
    let setup = Setup::new();
    let home = log_in(&setup, u64::MAX);
    let forbidden = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    setup.assert_fetches(&[forbidden, ("HF_HOME", &home)]);
    setup.server.gate(ID, "right");
    let gated = setup.fetch(ID, &[forbidden, ("HF_TOKEN", "right")]);
    assert_fails(gated, &["gated", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    let requests = setup.server.take_requests();
    assert!(requests.len() > 3 && requests.iter().all(|it| it.token.is_none()));
}

#[test]
fn an_expired_login_says_so_and_public_models_still_come() {
    let setup = Setup::new();
    setup
        .server
        .publish("maker/public", &setup.sandbox.path("model"));
    setup.server.gate(ID, "right");
    let home = log_in(&setup, 1_700_000_000);
    let variables = [("HF_HOME", home.as_str())];
    for id in [ID, "maker/private"] {
        assert_fails(
            setup.fetch(id, &variables),
            &["has expired", "`hf auth login`"],
        );
    }
    assert!(setup.fetch("maker/public", &variables).unwrap() == setup.published());
    log_in(&setup, u64::MAX);
    setup.assert_fetches(&variables);

    // Only the hub knows that a token from elsewhere has expired.
    let message = "Invalid credentials in Authorization header";
    (setup.server).inject_at_hub([Fault::StatusWith(401, "x-error-message", message)]);
    let rejected = setup.fetch(ID, &[("HF_TOKEN", "old")]);
    assert_fails(rejected, &["has expired", "`hf auth login`"]);
}

#[test]
fn another_servers_file_resumes_and_is_checked() {
    let setup = Setup::new();
    setup.assert_fetches(&[]);
    let stored = setup.downloads_of_weights().remove(0).path;
    let checksum = Checksum::Sha256(stored.trim_start_matches("/storage/").into());
    let server = Server::new(&setup.server.endpoint()).unwrap();
    let path = format!("{ID}/resolve/main/model.safetensors");
    let size = server.size(&path).unwrap();
    let target = setup.sandbox.path("new/file");
    let download = || server.download(&path, size, checksum.clone(), &target, &quiet);

    setup.server.inject([Fault::Corrupt]);
    assert_fails(download(), &["SHA-256"]);
    assert_eq!(setup.sandbox.path("new").read_dir().unwrap().count(), 0);
    setup.server.inject([Fault::CutAfter(1000)]);
    download().unwrap();
    assert!(fs::read(target).unwrap() == setup.published()[1]);
    assert_eq!(setup.downloads_of_weights().last().unwrap().offset, 1000);
    assert_eq!(server.text("absent").unwrap(), None);
}

#[test]
fn stray_files_in_the_cache_are_replaced() {
    let setup = Setup::new();
    fs::create_dir_all(setup.cached("")).unwrap();
    for name in ["blobs", "snapshots", "refs"] {
        fs::write(setup.cached(name), "stray").unwrap();
    }
    setup.assert_fetches(&[]);
    setup.assert_fetches(&[("HF_HUB_OFFLINE", "1")]);
}

#[test]
fn two_exports_share_one_download() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        scope.spawn(|| setup.assert_fetches(&[]));
        scope.spawn(|| setup.assert_fetches(&[]));
    });
    assert_eq!(setup.downloads_of_weights().len(), 1);
}

#[test]
fn the_cache_serves_when_the_hub_is_silent() {
    let setup = Setup::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let mut hub = setup.hub(&[("HF_ENDPOINT", &endpoint)]);
    hub.lookup_timeout = Duration::from_millis(50);
    assert_fails(open(&hub, ID), &[&endpoint, "did not answer"]);

    setup.assert_fetches(&[]);
    let repo = open(&hub, ID).unwrap();
    assert!(repo.offline_reason().unwrap().contains("out of reach"));
    assert!(repo.file("model.safetensors", &quiet).unwrap().is_some());
}

#[test]
fn bad_settings_are_named() {
    let setup = Setup::new();
    assert_fails(
        setup.fetch(ID, &[("HF_ENDPOINT", "no address")]),
        &["HF_ENDPOINT must be"],
    );
    let file = setup.sandbox.path("model/config.json");
    assert_fails(
        setup.fetch(ID, &[("HF_HOME", file.to_str().unwrap())]),
        &["cannot write", "HF_HOME"],
    );
    for id in ["a/..", "a/b@../c", "a/b@", "a--b/c", "/b", "a/b c"] {
        assert_eq!(RepoId::parse(id), None, "{id}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn the_cache_is_shared_with_huggingface_hub() {
    let (setup, theirs) = (Setup::new(), "maker/theirs");
    setup.server.publish(theirs, &setup.sandbox.path("model"));
    setup.assert_fetches(&[]);
    let mut python = setup.sandbox.command(inputs::python());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/oracle/hub_cache.py"
    ));
    let outcome = python
        .args([ID, theirs])
        .envs(setup.server.variables())
        .succeeds();

    let weights = fs::read(outcome.stdout.trim()).unwrap();
    assert!(weights == setup.sandbox.read("model/model.safetensors"));
    let fetched = setup.fetch(theirs, &[("HF_HUB_OFFLINE", "1")]).unwrap();
    assert!(fetched == setup.published());
}
