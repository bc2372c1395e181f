//! Hands the requests to the worker one at a time, in the order of their arrival.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use hyper::StatusCode;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, mpsc};

use super::error::{ApiError, MODEL_CHANGED};
use super::http::Busy;
use super::protocol::{self, Event, Job, ModelInfo, Order, Progress};
use crate::cli::{Failure, console};

const MAX_WAITING: usize = 64;

#[derive(Default)]
pub(super) struct Queue {
    waiting: RefCell<VecDeque<Waiting>>,
    arrival: Notify,
    /// Why the model cannot answer now.
    outage: Cell<Option<&'static str>>,
    is_npu_lost: Rc<Cell<bool>>,
}

struct Waiting {
    /// One for each of the request's prompts.
    jobs: VecDeque<Job>,
    /// Unbounded, so that a slow reader never holds up the model. The context bounds an answer.
    client: mpsc::UnboundedSender<Progress>,
    _connection: Busy,
}

impl Queue {
    /// Dropping the receiver withdraws the jobs, or stops the answer.
    pub fn submit(
        &self,
        jobs: Vec<Job>,
        connection: Busy,
    ) -> Result<mpsc::UnboundedReceiver<Progress>, ApiError> {
        let mut waiting = self.waiting.borrow_mut();
        waiting.retain(|it| !it.client.is_closed());
        if waiting.len() >= MAX_WAITING {
            let message = format!("{MAX_WAITING} requests are waiting already; try again later");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("queue_full"));
        }
        let (client, progress) = mpsc::unbounded_channel();
        waiting.push_back(Waiting {
            jobs: jobs.into(),
            client,
            _connection: connection,
        });
        self.arrival.notify_one();
        Ok(progress)
    }

    pub fn outage(&self) -> Option<&'static str> {
        let restart = "the DSP restarted, and the model is not back on the NPU yet";
        (self.outage.get()).or(self.is_npu_lost.get().then_some(restart))
    }

    /// Returns only if the model can no longer be loaded.
    pub async fn work_off(&self, mut worker: Worker) -> Failure {
        worker.is_npu_lost = self.is_npu_lost.clone();
        loop {
            let crash = tokio::select! {
                biased;
                crash = worker.crash() => Some(crash),
                waiting = self.next() => self.take_turn(&mut worker, waiting).await.err(),
            };
            if let Some(crash) = crash {
                console::warn(format_args!("{crash}. Loading the model again"));
                self.outage.set(Some("the model is loading again"));
                self.is_npu_lost.set(false);
                if let Err(failure) = worker.loaded().await {
                    return failure;
                }
                self.outage.set(None);
            }
        }
    }

    /// Runs one job. A request with more goes to the back, so that it holds up no other for long.
    async fn take_turn(&self, worker: &mut Worker, mut waiting: Waiting) -> Result<(), String> {
        let Some(job) = waiting.jobs.pop_front() else {
            return Ok(());
        };
        let last = worker.answer(job, &waiting.client).await?;
        match &last {
            Progress::Failed(error) if error.code.as_deref() == Some(MODEL_CHANGED) => {
                let outage = "the model's file was overwritten; start the server again";
                if self.outage.replace(Some(outage)).is_none() {
                    console::warn(format_args!("{}", error.message));
                }
            }
            Progress::Done(_) | Progress::Embedded(_) | Progress::Ranked(_) => {
                self.outage.set(None)
            }
            _ => {}
        }
        let has_failed = matches!(last, Progress::Failed(_));
        let _ = waiting.client.send(last);
        if !has_failed && !waiting.jobs.is_empty() {
            self.waiting.borrow_mut().push_back(waiting);
        }
        Ok(())
    }

    async fn next(&self) -> Waiting {
        loop {
            let first = self.waiting.borrow_mut().pop_front();
            match first {
                Some(waiting) if waiting.client.is_closed() => {}
                Some(waiting) => return waiting,
                None => self.arrival.notified().await,
            }
        }
    }
}

/// The server's end of the connection to the worker.
pub(super) struct Worker {
    events: Split<BufReader<OwnedReadHalf>>,
    orders: OwnedWriteHalf,
    last_job: u64,
    /// Follows the worker's events, whatever is being waited for.
    is_npu_lost: Rc<Cell<bool>>,
}

impl Worker {
    pub fn new(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (events, orders) = UnixStream::from_std(socket)?.into_split();
        Ok(Self {
            events: BufReader::new(events).split(b'\n'),
            orders,
            last_job: 0,
            is_npu_lost: Rc::default(),
        })
    }

    pub async fn loaded(&mut self) -> Result<ModelInfo, Failure> {
        loop {
            match self.event().await {
                Event::Loaded(model) => return Ok(model),
                Event::CannotLoad(cause) | Event::Crashed(cause) => {
                    return Err(Failure::failed(cause));
                }
                Event::Job(..) | Event::NpuLost(_) => {}
            }
        }
    }

    async fn crash(&mut self) -> String {
        loop {
            if let Event::Crashed(crash) = self.event().await {
                return crash;
            }
        }
    }

    /// Passes the pieces on, and returns the job's last message. Fails with the description of a
    /// crash, which the client has been told of.
    async fn answer(
        &mut self,
        job: Job,
        client: &mpsc::UnboundedSender<Progress>,
    ) -> Result<Progress, String> {
        self.last_job += 1;
        self.order(&Order::Start(self.last_job, job.into())).await;
        let mut is_stopping = false;
        loop {
            let event = tokio::select! {
                event = self.event() => event,
                () = client.closed(), if !is_stopping => {
                    is_stopping = true;
                    self.order(&Order::Stop).await;
                    continue;
                }
            };
            match event {
                Event::Job(number, progress) if number == self.last_job => {
                    if !matches!(progress, Progress::Piece(_)) {
                        return Ok(progress);
                    }
                    let _ = client.send(progress);
                }
                Event::Crashed(crash) => {
                    let error = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, &crash);
                    let _ = client.send(Progress::Failed(error.code("model_crashed")));
                    // The job may still be in the socket, where the next worker finds it.
                    self.order(&Order::Stop).await;
                    return Err(crash);
                }
                _ => {}
            }
        }
    }

    /// A socket that cannot be written to cannot be read either, and [`Self::event`] reports that.
    async fn order(&mut self, order: &Order) {
        if let Ok(line) = protocol::line(order) {
            let _ = self.orders.write_all(line.as_bytes()).await;
        }
    }

    /// Loses nothing if it is cancelled.
    async fn event(&mut self) -> Event {
        while let Ok(Some(line)) = self.events.next_segment().await {
            match serde_json::from_slice(&line) {
                Ok(Event::NpuLost(is_lost)) => self.is_npu_lost.set(is_lost),
                Ok(event) => return event,
                Err(_) => {}
            }
        }
        Event::Crashed("the process that runs the model is gone".into())
    }
}
