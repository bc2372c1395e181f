//! `ptero-run serve` on a free port of loopback, and a client that can misbehave.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::Value;

use super::sandbox::{Outcome, Sandbox, signal};

pub struct Server {
    child: Option<Child>,
    address: String,
    _sandbox: Sandbox,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Server {
    pub fn start(sandbox: Sandbox, flags: &str) -> Self {
        let mut child = sandbox.spawn(format!("serve --port 0 toy.pte {flags}").trim_end());
        let mut url = String::new();
        (BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut url)).unwrap();
        let Some(address) = url.split('/').nth(2) else {
            panic!("{:?}", Outcome::of(child));
        };
        Self {
            address: address.into(),
            child: Some(child),
            _sandbox: sandbox,
        }
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// Sends a request such as `GET /health`. Each of `headers` ends its line.
    pub fn send(&self, route: &str, headers: &str, body: &str) -> TcpStream {
        let host = if headers.contains("Host:") {
            ""
        } else {
            "Host: localhost\r\n"
        };
        let request = format!(
            "{route} HTTP/1.1\r\n{host}{headers}Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut socket = self.connect();
        socket.write_all(request.as_bytes()).unwrap();
        socket
    }

    pub fn ask(&self, route: &str, headers: &str, body: &str) -> Reply {
        Reply::of(self.send(route, headers, body))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.ask(&format!("POST /v1/{path}"), "", &body.to_string())
    }

    /// The supervisor, the server, the process that restarts the worker, and the worker.
    pub fn processes(&self) -> Vec<u32> {
        let child_of = |parent: &u32| {
            let mut processes = std::fs::read_dir("/proc").unwrap().flatten();
            processes.find_map(|entry| {
                let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
                let pid = entry.file_name().to_str()?.parse().ok();
                pid.filter(|_| status.contains(&format!("\nPPid:\t{parent}\n")))
            })
        };
        std::iter::successors(self.child.as_ref().map(Child::id), child_of).collect()
    }

    /// Returns once every process has closed its stderr.
    pub fn stop(&mut self) -> Option<Outcome> {
        let child = self.child.take()?;
        signal(&child, libc::SIGTERM);
        Some(Outcome::of(child))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Reply {
    pub fn of(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self {
            status: head[9..12].parse().unwrap(),
            head: head.into(),
            body: body.into(),
        }
    }

    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream that ended well.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let mut events: Vec<_> = self
            .body
            .lines()
            .filter_map(|it| it.strip_prefix("data: "))
            .collect();
        assert_eq!(events.pop(), Some("[DONE]"), "{self:?}");
        events
            .iter()
            .map(|it| serde_json::from_str(it).unwrap())
            .collect()
    }
}
