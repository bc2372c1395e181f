//! The bodies of requests and responses.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::StatusCode;
use hyper::body::{Body as _, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ApiError;
use super::layout::Layout;
use super::protocol::Progress;

pub(super) const MAX_REQUEST_BYTES: usize = 2 << 20;
/// A client that is still sending may never see its refusal, so this much is read and dropped.
const MAX_DRAINED_BYTES: usize = 64 << 20;

pub(super) async fn read(mut body: Incoming) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut total) = (Vec::new(), 0);
    if body.size_hint().lower() > MAX_DRAINED_BYTES as u64 {
        total = usize::MAX;
    }
    while total <= MAX_DRAINED_BYTES
        && let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await
    {
        let frame =
            frame.map_err(|error| ApiError::invalid(format!("the body is broken: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        total += data.len();
        if total <= MAX_REQUEST_BYTES {
            bytes.extend_from_slice(&data);
        }
    }
    if total > MAX_REQUEST_BYTES {
        let message = format!(
            "the body is over {} MiB; shorten it",
            MAX_REQUEST_BYTES >> 20
        );
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("body_too_large"));
    }
    Ok(bytes)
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
