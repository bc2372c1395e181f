//! `serve`: OpenAI's HTTP interface.
//!
//! This process speaks HTTP and keeps the queue. The model runs in a [`worker`] process, which is
//! started again if Qualcomm's library ends it.

mod body;
mod completion;
mod error;
mod fields;
mod guard;
mod http;
mod layout;
mod protocol;
mod queue;
mod responses;
mod tokenize;
mod worker;

use std::io::{self, IsTerminal};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::args::BackendArgs;
use super::{Failure, console, supervisor};
use guard::Guard;
use protocol::Event;
use queue::{Queue, Worker};

/// The arguments of `serve`.
#[derive(Args, Clone, Debug)]
pub struct Serve {
    /// The model, a .pte file
    file: PathBuf,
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
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Serve {
    pub(super) fn run(self) -> Result<(), Failure> {
        if self.backend.profile.is_some() {
            let problem = "--profile would grow for as long as the server runs; use it with `run`";
            return Err(Failure::usage(problem));
        }
        let listener = TcpListener::bind((&*self.host, self.port)).map_err(|error| {
            let (host, port) = (&self.host, self.port);
            Failure::failed(format!(
                "cannot listen on {host}:{port}: {error}; choose another --port or --host"
            ))
        })?;
        let (own_end, worker_end) = UnixStream::pair().map_err(cannot_start)?;
        let (listener, own_end) = supervisor::keep_running(
            (listener, own_end),
            || worker::run(&self, &worker_end),
            |crash| protocol::send(&worker_end, &Event::Crashed(crash)).is_ok(),
        )
        .map_err(cannot_start)?;
        drop(worker_end);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let serving = self.serve(listener, own_end);
        tokio::task::LocalSet::new().block_on(&runtime.map_err(cannot_start)?, serving)
    }

    async fn serve(self, listener: TcpListener, worker: UnixStream) -> Result<(), Failure> {
        let mut worker = Worker::new(worker).map_err(cannot_start)?;
        let model = worker.loaded().await?;
        let address = listener.local_addr().map_err(cannot_start)?;
        if !address.ip().is_loopback() && self.api_key.is_none() {
            console::warn(format_args!(
                "anyone who can reach {address} can use the model; add --api-key"
            ));
        }
        supervisor::step("serving");
        console::say(format_args!(
            "serving {} on {} at http://{address}/v1",
            model.name.escape_debug(),
            model.backend
        ));
        if !io::stdout().is_terminal() {
            // A script learns the port from this. A server that nobody reads from goes on.
            let _ = console::print(format_args!("http://{address}/v1\n"));
        }
        let server = Rc::new(http::Server {
            guard: Guard {
                api_key: self.api_key,
                origins: self.allow_origin,
                hosts: [self.allow_host, vec![self.host]].concat(),
            },
            queue: Queue::default(),
            history: Rc::default(),
            model,
        });
        tokio::select! {
            failure = server.queue.work_off(worker) => Err(failure),
            error = http::listen(listener, server.clone()) => error.map_err(cannot_start),
        }
    }
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::failed(format!("cannot start the server: {error}"))
}
