//! Writing a short message's head and body in one piece.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;

const JOINED_BYTES_MAX: usize = 1024;

/// A socket's `send` is quicker than its `writev`, by more than it takes to copy a short message.
pub fn poll_write_joined(
    stream: Pin<&mut impl AsyncWrite>,
    context: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    if slices.iter().map(|slice| slice.len()).sum::<usize>() > JOINED_BYTES_MAX {
        return stream.poll_write_vectored(context, slices);
    }
    let mut joined = [0; JOINED_BYTES_MAX];
    let length = io::Write::write_vectored(&mut &mut joined[..], slices)?;
    stream.poll_write(context, &joined[..length])
}
