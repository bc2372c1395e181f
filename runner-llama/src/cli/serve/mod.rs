//! `serve`: OpenAI's HTTP interface.
//!
//! This process speaks HTTP and keeps a queue for each model. Each model runs in a [`worker`]
//! process, which is started again if Qualcomm's library ends it.

mod body;
mod completion;
mod embeddings;
mod error;
mod fields;
mod guard;
mod http;
mod layout;
mod models;
mod protocol;
mod queue;
mod responses;
mod route;
mod tokenize;
mod worker;

use std::io::{self, IsTerminal};
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::args::BackendArgs;
use super::{Failure, console, supervisor};
use guard::Guard;
use models::Models;
use protocol::Event;
use queue::Worker;
use responses::History;

/// The arguments of `serve`.
#[derive(Args, Clone, Debug)]
pub struct Serve {
    /// The models, .pte files; a request's `model` picks one of several
    #[arg(required = true, value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// Answer only requests with the header `Authorization: Bearer KEY`
    #[arg(long, value_name = "KEY", env = "PTERO_API_KEY", hide_env_values = true,
        value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages of this origin call the server, such as http://localhost:5173; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Let clients reach the server by this name, besides localhost and addresses; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most tiles for a picture, in a request that states none [default: the model's own]
    #[arg(long, value_name = "N")]
    max_tiles: Option<NonZeroUsize>,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Serve {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        for file in &mut self.files {
            super::catalog::pick_here(file)?;
        }
        if self.backend.profile.is_some() {
            let problem = "--profile would grow for as long as the server runs; use it with `run`";
            return Err(Failure::usage(problem));
        }
        if self.files.len() > 1 && (self.tokenizer.is_some() || !self.backend.data.is_empty()) {
            let problem = "--tokenizer and --data belong to one file; serve that file by itself";
            return Err(Failure::usage(problem));
        }
        let mut listener = TcpListener::bind((&*self.host, self.port)).map_err(|error| {
            let (host, port) = (&self.host, self.port);
            Failure::failed(format!(
                "cannot listen on {host}:{port}: {error}; choose another --port or --host"
            ))
        })?;
        let mut own_ends = Vec::new();
        for file in &self.files {
            let (own_end, worker_end) = UnixStream::pair().map_err(cannot_start)?;
            own_ends.push(own_end);
            // A worker ends when its socket closes, so no other worker may hold that open.
            (listener, own_ends) = supervisor::keep_running(
                (listener, own_ends),
                || worker::run(&self, file, &worker_end),
                |crash| protocol::send(&worker_end, &Event::Crashed(crash)).is_ok(),
            )
            .map_err(cannot_start)?;
        }

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let serving = self.serve(listener, own_ends);
        tokio::task::LocalSet::new().block_on(&runtime.map_err(cannot_start)?, serving)
    }

    async fn serve(self, listener: TcpListener, sockets: Vec<UnixStream>) -> Result<(), Failure> {
        let mut workers = Vec::new();
        let mut loaded = Vec::new();
        for (file, socket) in self.files.iter().zip(sockets) {
            let mut worker = Worker::new(socket).map_err(cannot_start)?;
            let info = worker.loaded().await;
            loaded.push(info.map_err(|failure| self.name_file(file, failure))?);
            workers.push(worker);
        }
        let models = Models::new(&self.files, loaded)?;
        if self.max_tiles.is_some() && !models.take_pictures() {
            console::warn("--max-tiles has no effect, as none of the models takes pictures");
        }
        let address = listener.local_addr().map_err(cannot_start)?;
        if !address.ip().is_loopback() && self.api_key.is_none() {
            console::warn(format_args!(
                "anyone who can reach {address} can use the model; add --api-key"
            ));
        }
        supervisor::step("serving");
        for model in models.iter() {
            console::say(format_args!(
                "serving {} on {} at http://{address}/v1",
                model.info.name.escape_debug(),
                model.info.backend
            ));
        }
        if !io::stdout().is_terminal() {
            // A script learns the port from this. A server that nobody reads from goes on.
            let _ = console::print(format_args!("http://{address}/v1\n"));
        }
        let server = Rc::new(http::Server {
            guard: Guard {
                api_key: self.api_key.clone(),
                origins: self.allow_origin.clone(),
                hosts: [self.allow_host.clone(), vec![self.host.clone()]].concat(),
            },
            history: Rc::new(History::new(models.take_pictures()).into()),
            models,
        });
        let (report, mut failures) = tokio::sync::mpsc::unbounded_channel();
        for (index, worker) in workers.into_iter().enumerate() {
            let server = server.clone();
            let report = report.clone();
            tokio::task::spawn_local(async move {
                report.send((index, server.models[index].queue.work_off(worker).await))
            });
        }
        tokio::select! {
            Some((index, failure)) = failures.recv() => Err(self.name_file(&self.files[index], failure)),
            error = http::listen(listener, server.clone()) => error.map_err(cannot_start),
        }
    }

    fn name_file(&self, file: &Path, failure: Failure) -> Failure {
        match self.files.len() {
            1 => failure,
            _ => Failure::failed(format!("cannot serve {}: {failure}", file.display())),
        }
    }
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::failed(format!("cannot start the server: {error}"))
}
