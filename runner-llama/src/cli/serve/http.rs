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
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::body::{self, Body, Share};
use super::error::ApiError;
use super::fields::Fields;
use super::guard::Guard;
use super::layout::Work;
use super::models::{Models, Served};
use super::protocol::Progress;
use super::responses::History;
use super::route::Route;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// How long a client may take over sending a request, over reading an answer, or between the two.
const CLIENT_TIME: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) struct Server {
    pub guard: Guard,
    pub models: Models,
    pub history: Rc<RefCell<History>>,
}

/// Since when a connection has waited for its client. `None` while it waits for the model.
type Clock = Rc<Cell<Option<Instant>>>;

/// Keeps a connection open, and its body counted, while its request is queued or being answered.
pub(super) struct Busy {
    clock: Clock,
    _share: Share,
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.clock.set(Some(Instant::now()));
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
        let caller = self.guard.check_caller(&head.headers);
        let is_trusted = caller.is_ok() && self.guard.check_key(&head.headers).is_ok();
        let limit = match Route::at(head.uri.path()).filter(|_| is_trusted) {
            Some(route) => route.body_limit(self.models.take_pictures()),
            None => body::MAX_REQUEST_BYTES,
        };
        let body = body::read(body, limit).await;
        let origin = match caller {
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
        body: Result<(Vec<u8>, Share), ApiError>,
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
        let Some(route) = Route::at(path) else {
            let found = self.look_up(path)?;
            return takes(Method::GET).map(|()| json_response(StatusCode::OK, found.to_string()));
        };
        takes(Method::POST)?;
        let (body, share) = body.map_err(|mut error| {
            let is_too_large = error.status() == StatusCode::PAYLOAD_TOO_LARGE;
            if is_too_large && route.takes_pictures() && !self.models.take_pictures() {
                error.message += ", and leave out any picture, as no model here takes one";
            }
            error
        })?;
        let mut fields = Fields::parse(&body, route.text_limit())?;
        drop(body);
        let model = self.models.pick(&fields.take("model"), route)?;
        let work = route.read(fields, &model.info, &self.history)?;
        clock.set(None);
        let busy = Busy {
            clock: clock.clone(),
            _share: share,
        };
        Self::complete(model, work, busy).await
    }

    fn look_up(&self, path: &str) -> Result<Value, ApiError> {
        if let Some(name) = path.strip_prefix("/v1/models/") {
            let name = percent_decode_str(name).decode_utf8_lossy();
            return self.models.named(&name).map(Served::describe);
        }
        match path {
            "/health" => match self.models.outage() {
                Some(outage) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, outage)),
                None => Ok(json!({"status": "ok"})),
            },
            "/v1/models" => {
                let models = Vec::from_iter(self.models.iter().map(Served::describe));
                Ok(json!({"object": "list", "data": models}))
            }
            _ => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "there is no {path}; the routes are /v1/chat/completions, /v1/responses, \
                     /v1/completions, /v1/embeddings, /v1/rerank, /tokenize, /detokenize, \
                     /v1/models and /health"
                ),
            )),
        }
    }

    async fn complete(model: &Served, work: Work, busy: Busy) -> Result<Response<Body>, ApiError> {
        let mut layout = work.layout;
        let mut progress = model.queue.submit(work.jobs, busy)?;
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
        Ok(json_response(StatusCode::OK, whole.ok_or_else(ending)?))
    }
}

fn refusal(error: &ApiError) -> Response<Body> {
    let mut response = json_response(error.status(), error.to_json().to_string());
    let advice = match error.status() {
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        _ => None,
    };
    (response.headers_mut())
        .extend(advice.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

fn json_response(status: StatusCode, json: String) -> Response<Body> {
    let ready = Some(json);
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
