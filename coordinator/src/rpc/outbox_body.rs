//! Sends a node's outbox as the body of a gRPC response.
//!
//! tonic's own body keeps a buffer as large as its largest message for as long as the stream lasts.
//! A node's first assignment is far larger than all later ones, and its stream lasts for months.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::HeaderMap;
use hyper::body::{Body, Frame};
use muster_proto::v1::CoordinatorMessage;
use prost::Message;
use prost::bytes::{BufMut, Bytes, BytesMut};
use tokio_stream::Stream;
use tonic::Status;

use crate::control::Outbox;

/// gRPC puts a byte for the compression and four for the length before each message.
const PREFIX_BYTES: usize = 5;
const UNCOMPRESSED: u8 = 0;

/// The stream of a response from [`respond_with`], which is never sent.
pub type Placeholder = tokio_stream::Empty<Result<CoordinatorMessage, Status>>;

pub fn respond_with(outbox: Outbox) -> tonic::Response<Placeholder> {
    let mut response = tonic::Response::new(tokio_stream::empty());
    response.extensions_mut().insert(outbox);
    response
}

/// Gives a response from [`respond_with`] its real body, and leaves any other as it is.
pub fn complete(
    mut response: hyper::Response<tonic::body::Body>,
) -> hyper::Response<tonic::body::Body> {
    if let Some(outbox) = response.extensions_mut().remove::<Outbox>() {
        *response.body_mut() = tonic::body::Body::new(OutboxBody(Some(outbox)));
    }
    response
}

/// It is empty once the trailers have been sent.
struct OutboxBody(Option<Outbox>);

fn data_frame(message: &CoordinatorMessage) -> Result<Frame<Bytes>, Status> {
    let length = message.encoded_len();
    let mut bytes = BytesMut::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(UNCOMPRESSED);
    bytes.put_u32(length as u32);
    message
        .encode(&mut bytes)
        .map_err(|cause| Status::internal(cause.to_string()))?;
    Ok(Frame::data(bytes.freeze()))
}

fn trailers(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}

impl Body for OutboxBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(outbox) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let status = match ready!(Pin::new(outbox).poll_next(context)) {
            Some(Ok(message)) => return Poll::Ready(Some(data_frame(&message))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        self.0 = None;
        Poll::Ready(Some(trailers(&status)))
    }
}
