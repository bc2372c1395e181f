//! Connections and routes.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::body::{self, Body};
use super::error::ApiError;
use super::fields::Fields;
use super::guard::Guard;
use super::layout::Work;
use super::protocol::{ModelInfo, Progress};
use super::queue::Queue;
use super::responses::{self, History};
use super::{completion, tokenize};

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// How long a client may take over sending a request, over reading an answer, or between the two.
const CLIENT_TIME: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) struct Server {
    pub guard: Guard,
    pub queue: Queue,
    pub model: ModelInfo,
    pub history: Rc<RefCell<History>>,
}

/// Since when a connection has waited for its client. `None` while it waits for the model.
type Clock = Rc<Cell<Option<Instant>>>;

/// Keeps a connection open while its request is queued or being answered.
pub(super) struct Busy(Clock);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set(Some(Instant::now()));
    }
}

/// Returns only if it cannot start.
pub(super) async fn listen(listener: std::net::TcpListener, server: Rc<Server>) -> io::Result<()> {
    static PLACES: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    while let Ok(place) = PLACES.acquire().await {
        let Ok((socket, _)) = listener.accept().await else {
            // Such as too many open files, which passes.
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let server = server.clone();
        tokio::task::spawn_local(async move {
            server.converse(socket).await;
            drop(place);
        });
    }
    Ok(())
}

impl Server {
    async fn converse(&self, socket: TcpStream) {
        // Without this, each token's few bytes would wait for the last one's acknowledgement.
        let _ = socket.set_nodelay(true);
        let clock = &Rc::new(Cell::new(Some(Instant::now())));
        let service = service_fn(|request| async move {
            clock.set(Some(Instant::now()));
            Ok::<_, Infallible>(self.respond(request, clock).await)
        });
        let mut builder = http1::Builder::new();
        builder
            .max_buf_size(MAX_HEADER_BYTES)
            .header_read_timeout(None);
        let time_out = async {
            let waited = || clock.get().map_or(Duration::ZERO, |since| since.elapsed());
            while let Some(left) = CLIENT_TIME.checked_sub(waited()) {
                tokio::time::sleep(left).await;
            }
        };
        // A broken connection is the client's to report.
        tokio::select! {
            _ = builder.serve_connection(TokioIo::new(socket), service) => {}
            () = time_out => {}
        }
    }

    async fn respond(&self, request: hyper::Request<Incoming>, clock: &Clock) -> Response<Body> {
        let (head, body) = request.into_parts();
        let body = body::read(body).await;
        let origin = match self.guard.check_caller(&head.headers) {
            Ok(origin) => origin,
            Err(error) => return refusal(&error),
        };
        let routed = self.route(&head, body, clock).await;
        let mut response = routed.unwrap_or_else(|error| refusal(&error));
        if let Some(origin) = origin {
            let headers = response.headers_mut();
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(header::VARY, HeaderValue::from_static("Origin"));
            if let Some(asked) = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
        }
        response
    }

    async fn route(
        &self,
        head: &Parts,
        body: Result<Vec<u8>, ApiError>,
        clock: &Clock,
    ) -> Result<Response<Body>, ApiError> {
        let path = head.uri.path();
        if head.method == Method::OPTIONS {
            return Ok(response(
                StatusCode::NO_CONTENT,
                "text/plain",
                Body::default(),
            ));
        }
        if path != "/health" {
            self.guard.check_key(&head.headers)?;
        }
        let takes = |method: Method| {
            let message = format!("{path} takes {method}, not {}", head.method);
            let is_taken =
                head.method == method || (&head.method, &method) == (&Method::HEAD, &Method::GET);
            is_taken
                .then_some(())
                .ok_or(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message))
        };
        let read: fn(Fields, &Self) -> Result<Work, ApiError> = match path {
            "/v1/chat/completions" => |fields, it| completion::chat(fields, &it.model),
            "/v1/completions" => |fields, it| completion::text(fields, &it.model),
            "/v1/responses" => |fields, it| responses::read(fields, &it.model, &it.history),
            "/tokenize" => |fields, it| tokenize::tokenize(fields, &it.model),
            "/detokenize" => |fields, _| tokenize::detokenize(fields),
            _ => {
                let found = self.look_up(path)?;
                return takes(Method::GET).map(|()| json_response(StatusCode::OK, &found));
            }
        };
        takes(Method::POST)?;
        let work = read(Fields::parse(&body?)?, self)?;
        clock.set(None);
        self.complete(work, Busy(clock.clone())).await
    }

    fn look_up(&self, path: &str) -> Result<Value, ApiError> {
        let model = json!({
            "id": self.model.name,
            "object": "model",
            "created": 0,
            "owned_by": "ptero",
            "backend": self.model.backend,
            "max_model_len": self.model.context_len,
        });
        match path {
            "/health" => match self.queue.outage() {
                Some(outage) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, outage)),
                None => Ok(json!({"status": "ok"})),
            },
            "/v1/models" => Ok(json!({"object": "list", "data": [model]})),
            _ if path.strip_prefix("/v1/models/") == Some(&self.model.name) => Ok(model),
            _ => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "there is no {path}; the routes are /v1/chat/completions, /v1/responses, \
                     /v1/completions, /tokenize, /detokenize, /v1/models and /health"
                ),
            )),
        }
    }

    async fn complete(&self, work: Work, busy: Busy) -> Result<Response<Body>, ApiError> {
        let mut layout = work.layout;
        let mut progress = self.queue.submit(work.jobs, busy)?;
        // A stream starts with its first token, so that a refusal still has its status.
        while let Some(next) = progress.recv().await {
            if let Progress::Failed(error) = next {
                return Err(layout.explain(error));
            }
            let events = layout.add(next);
            if work.is_streamed {
                let body = Body {
                    ready: Some(events),
                    stream: Some((layout, progress)),
                };
                return Ok(response(StatusCode::OK, "text/event-stream", body));
            }
        }
        let whole = layout.whole();
        let ending = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is ending");
        Ok(json_response(StatusCode::OK, &whole.ok_or_else(ending)?))
    }
}

fn refusal(error: &ApiError) -> Response<Body> {
    let mut response = json_response(error.status(), &error.to_json());
    let advice = match error.status() {
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        _ => None,
    };
    (response.headers_mut())
        .extend(advice.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

fn json_response(status: StatusCode, value: &Value) -> Response<Body> {
    let ready = Some(value.to_string());
    response(
        status,
        "application/json",
        Body {
            ready,
            stream: None,
        },
    )
}

fn response(status: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}
