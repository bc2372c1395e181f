//! The bodies of requests and responses.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::StatusCode;
use hyper::body::{Body as _, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::error::ApiError;
use super::layout::Layout;
use super::protocol::Progress;

pub(super) const MAX_REQUEST_BYTES: usize = 2 << 20;
/// For a list of texts to embed or to rerank.
pub(super) const MAX_TEXTS_BYTES: usize = 8 << 20;
/// Holds a photograph of 70 MB in base64.
pub(super) const MAX_PICTURES_BYTES: usize = 96 << 20;
/// What the requests that are being read, waiting or answered hold together, beyond
/// [`MAX_REQUEST_BYTES`] each.
static LARGE_BODIES: Semaphore = Semaphore::const_new(256 << 20);
/// A client that is still sending may never see its refusal, so this much is read and dropped.
const MAX_DRAINED_BYTES: usize = 128 << 20;

/// A request's share of the memory for large bodies.
pub(super) type Share = Option<SemaphorePermit<'static>>;

pub(super) async fn read(mut body: Incoming, limit: usize) -> Result<(Vec<u8>, Share), ApiError> {
    let too_large = || too_large(format!("the body is over {} MiB; shorten it", limit >> 20));
    let stated = body.size_hint().lower();
    if stated > MAX_DRAINED_BYTES as u64 {
        return Err(too_large());
    }
    let mut kept = Ok((Vec::new(), None));
    let mut total = 0;
    while total <= MAX_DRAINED_BYTES
        && let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await
    {
        let frame =
            frame.map_err(|error| ApiError::invalid(format!("the body is broken: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        total += data.len();
        kept = kept.and_then(|(mut bytes, share)| {
            if total.max(stated as usize) > limit {
                return Err(too_large());
            }
            let share = grow(share, total.saturating_sub(MAX_REQUEST_BYTES))?;
            bytes.extend_from_slice(&data);
            Ok((bytes, share))
        });
    }
    kept
}

fn grow(share: Share, bytes: usize) -> Result<Share, ApiError> {
    let held = share.as_ref().map_or(0, SemaphorePermit::num_permits);
    let Ok(mut grown) = LARGE_BODIES.try_acquire_many((bytes - held) as u32) else {
        let message = "other large requests fill the server's memory; try again later";
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("queue_full"));
    };
    share.into_iter().for_each(|share| grown.merge(share));
    Ok(Some(grown))
}

/// The length of some JSON without its strings that start with `data:`.
pub(super) fn bytes_outside_data_urls(json: &[u8]) -> usize {
    let pieces = json.split(|&byte| byte == b'"');
    let urls = pieces.filter(|piece| piece.starts_with(b"data:"));
    json.len() - urls.map(<[u8]>::len).sum::<usize>()
}

pub(super) fn too_much_text(limit: usize) -> ApiError {
    let mib = limit >> 20;
    too_large(format!(
        "the body is over {mib} MiB without its pictures; shorten it"
    ))
}

fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("body_too_large")
}

/// A response's body: text that is ready, and then server-sent events if an answer is streamed.
#[derive(Default)]
pub(super) struct Body {
    pub ready: Option<String>,
    pub stream: Option<(Box<dyn Layout>, UnboundedReceiver<Progress>)>,
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let mut text = self.ready.take().unwrap_or_default();
        // A token that is held back makes no event.
        while text.is_empty()
            && let Some((layout, progress)) = &mut self.stream
            && let Some(progress) = ready!(progress.poll_recv(context))
        {
            text = layout.add(progress);
        }
        Poll::Ready((!text.is_empty()).then(|| Ok(Frame::data(text.into()))))
    }

    fn size_hint(&self) -> SizeHint {
        match self.stream {
            Some(_) => SizeHint::default(),
            None => SizeHint::with_exact(self.ready.as_ref().map_or(0, String::len) as u64),
        }
    }
}
