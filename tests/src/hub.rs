//! A server on the loopback interface that answers as the Hugging Face hub does.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// Something that goes wrong in one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The connection closes after this many bytes.
    CutAfter(usize),
    /// The whole file comes, whatever range was asked for.
    IgnoreRange,
    /// One byte is wrong.
    Corrupt,
    /// The answer has this status and no content.
    Status(u16),
    /// The same, with this header.
    StatusWith(u16, &'static str, &'static str),
    /// The connection closes with no answer.
    HangUp,
    /// Nothing: this request passes.
    None,
}

/// A request that was received.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// `HEAD` or `GET`.
    pub method: String,
    /// The path, which starts with `/storage/` if the request went to the second host.
    pub path: String,
    /// The bearer token.
    pub token: Option<String>,
    /// The first byte that was asked for.
    pub offset: usize,
}

/// The hub, and a second host that it redirects to for files of weights. Both stop on drop.
#[derive(Debug)]
pub struct LocalHub {
    addresses: [SocketAddr; 2],
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    /// Each model's commits, oldest first.
    models: HashMap<String, Vec<Commit>>,
    gates: HashMap<String, String>,
    blobs: HashMap<String, Vec<u8>>,
    /// Each data set's card.
    cards: HashMap<String, Value>,
    faults: VecDeque<Fault>,
    hub_faults: VecDeque<Fault>,
    requests: Vec<Request>,
    is_stopped: bool,
}

#[derive(Debug)]
struct Commit {
    hash: String,
    /// From name to SHA-256.
    files: HashMap<String, String>,
}

impl LocalHub {
    /// Starts a hub with no models.
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
        let addresses = listeners.each_ref().map(|it| it.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        for listener in listeners {
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    if state.lock().unwrap().is_stopped {
                        break;
                    }
                    // A client may hang up at any time.
                    _ = serve(&state, &stream, addresses[1]);
                }
            });
        }
        Self { addresses, state }
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.addresses[0])
    }

    /// The variables that make a command use this hub.
    pub fn variables(&self) -> [(&'static str, String); 2] {
        [
            ("HF_ENDPOINT", self.endpoint()),
            ("HF_HUB_OFFLINE", "0".into()),
        ]
    }

    /// Makes the files in `folder` the model's newest commit, and returns the commit's hash.
    pub fn publish(&self, id: &str, folder: &Path) -> String {
        let mut state = self.state();
        let mut files = HashMap::new();
        let mut pending = vec![folder.to_owned()];
        while let Some(path) = pending.pop() {
            if let Ok(entries) = path.read_dir() {
                pending.extend(entries.flatten().map(|entry| entry.path()));
                continue;
            }
            let bytes = fs::read(&path).expect("a model's file");
            let name = path.strip_prefix(folder).expect("a path in the folder");
            files.insert(name.to_string_lossy().into(), sha256(&bytes));
            state.blobs.insert(sha256(&bytes), bytes);
        }
        let commits = state.models.entry(id.into()).or_default();
        let hash = sha256(format!("{id} {}", commits.len()).as_bytes())[..40].to_owned();
        commits.push(Commit {
            hash: hash.clone(),
            files,
        });
        hash
    }

    /// Publishes `folder` as a data set, whose card has this metadata.
    pub fn publish_data_set(&self, id: &str, folder: &Path, card: Value) {
        self.publish(&format!("datasets/{id}"), folder);
        self.state().cards.insert(format!("datasets/{id}"), card);
    }

    /// Spoils the next requests to the hub itself, one fault each.
    pub fn inject_at_hub(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state().hub_faults.extend(faults);
    }

    /// Lets only this token read the model.
    pub fn gate(&self, id: &str, token: &str) {
        self.state().gates.insert(id.into(), token.into());
    }

    /// Spoils the next downloads of weights, one fault each.
    pub fn inject(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.extend(faults);
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for LocalHub {
    fn drop(&mut self) {
        self.state().is_stopped = true;
        for address in self.addresses {
            _ = TcpStream::connect(address);
        }
    }
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn git_hash(bytes: &[u8]) -> String {
    let hasher = Sha1::new_with_prefix(format!("blob {}\0", bytes.len()));
    format!("{:x}", hasher.chain_update(bytes).finalize())
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    cut_after: Option<usize>,
}

impl Response {
    fn new(status: u16) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }

    fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

fn serve(state: &Mutex<State>, mut stream: &TcpStream, storage: SocketAddr) -> io::Result<()> {
    let request = read_request(stream)?;
    let response = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        let (mut response, fault) = match request.path.strip_prefix("/storage/") {
            Some(hash) => {
                let fault = state.faults.pop_front();
                let offset = request.offset * usize::from(fault != Some(Fault::IgnoreRange));
                let found = state.blobs.get(hash).map(|bytes| content(bytes, offset));
                (found.unwrap_or(Response::new(404)), fault)
            }
            None => {
                // An answer to HEAD has no body to corrupt.
                let is_due = |it: &mut Fault| *it != Fault::Corrupt || request.method == "GET";
                let fault = state.hub_faults.pop_front_if(is_due);
                (state.answer(&request, storage), fault)
            }
        };
        match fault {
            Some(Fault::CutAfter(count)) => response.cut_after = Some(count),
            Some(Fault::Corrupt) => response.body[0] ^= 1,
            Some(Fault::Status(status)) => response = Response::new(status),
            Some(Fault::StatusWith(status, name, value)) => {
                response = Response::new(status).with(name, value);
            }
            Some(Fault::HangUp) => return Ok(()),
            Some(Fault::IgnoreRange | Fault::None) | None => {}
        }
        response
    };
    let (status, body) = (response.status, response.body);
    let mut head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n");
    for (name, value) in response.headers {
        head += &format!("{name}: {value}\r\n");
    }
    head += &format!("content-length: {}\r\n\r\n", body.len());
    stream.write_all(head.as_bytes())?;
    if request.method == "GET" {
        stream.write_all(&body[..response.cut_after.unwrap_or(body.len())])?;
    }
    Ok(())
}

fn read_request(stream: &TcpStream) -> io::Result<Request> {
    let mut request = Request::default();
    for line in BufReader::new(stream).lines() {
        match line?.split_whitespace().collect::<Vec<_>>()[..] {
            [] => break,
            [method, path, "HTTP/1.1"] => {
                (request.method, request.path) = (method.into(), path.into());
            }
            [name, "Bearer", token] if name.eq_ignore_ascii_case("authorization:") => {
                request.token = Some(token.into());
            }
            [name, range] if name.eq_ignore_ascii_case("range:") => {
                let start = range.trim_start_matches("bytes=").trim_end_matches('-');
                request.offset = start.parse().map_err(io::Error::other)?;
            }
            _ => {}
        }
    }
    Ok(request)
}

impl State {
    fn answer(&self, request: &Request, storage: SocketAddr) -> Response {
        let Some(id) = request.path.strip_prefix("/api/") else {
            return self.resolve(request, storage);
        };
        let newest = self.models.get(id).and_then(|commits| commits.last());
        let Some((commit, card)) = newest.zip(self.cards.get(id)) else {
            return Response::new(401).with("x-error-code", "RepoNotFound");
        };
        let siblings = commit.files.keys().map(|name| json!({"rfilename": name}));
        let description = json!({
            "id": id.trim_start_matches("datasets/"),
            "sha": commit.hash,
            "siblings": siblings.collect::<Value>(),
            "cardData": card,
        });
        content(description.to_string().as_bytes(), 0)
    }

    fn resolve(&self, request: &Request, storage: SocketAddr) -> Response {
        let refusal = |status, code| Response::new(status).with("x-error-code", code);
        let parts = request.path.trim_start_matches('/').split_once("/resolve/");
        let Some((id, (revision, name))) =
            parts.and_then(|(id, rest)| Some((id, rest.split_once('/')?)))
        else {
            return Response::new(404);
        };
        let Some(commits) = self.models.get(id) else {
            return refusal(401, "RepoNotFound");
        };
        match (self.gates.get(id), &request.token) {
            (Some(_), None) => return refusal(401, "GatedRepo"),
            (Some(wanted), Some(given)) if wanted != given => return refusal(403, "GatedRepo"),
            _ => {}
        }
        let is_meant = |commit: &&Commit| revision == "main" || revision == commit.hash;
        let Some(commit) = commits.iter().rfind(is_meant) else {
            return refusal(404, "RevisionNotFound");
        };
        let response = match commit.files.get(&name.replace("%20", " ")) {
            None => refusal(404, "EntryNotFound"),
            Some(hash)
                if [".safetensors", ".pth", ".parquet"]
                    .iter()
                    .any(|it| name.ends_with(it)) =>
            {
                Response::new(302)
                    .with("location", format!("http://{storage}/storage/{hash}"))
                    .with("x-linked-etag", format!("\"{hash}\""))
                    .with("x-linked-size", self.blobs[hash].len().to_string())
            }
            Some(hash) => content(&self.blobs[hash], request.offset)
                .with("etag", format!("\"{}\"", git_hash(&self.blobs[hash]))),
        };
        response.with("x-repo-commit", &commit.hash)
    }
}

fn content(bytes: &[u8], offset: usize) -> Response {
    let mut response = match (offset, bytes.len()) {
        (0, _) => Response::new(200),
        (_, size) => Response::new(206).with(
            "content-range",
            format!("bytes {offset}-{}/{size}", size - 1),
        ),
    };
    response.body = bytes[offset..].to_vec();
    response
}
