//! Turns the bytes of a user's file into text. No other code decides how such a file is encoded.
//!
//! A file is UTF-8, unless its byte order mark says UTF-16. The mark is not part of the text.

use std::borrow::Cow;

#[derive(Debug, thiserror::Error)]
#[error("it is not UTF-8; save it with that encoding")]
pub struct NotText;

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, is_malformed) = decode_with_replacements(bytes);
    if is_malformed { Err(NotText) } else { Ok(text) }
}

/// Malformed bytes become U+FFFD, so the result must never be written back or sent on.
pub fn decode_lossily(bytes: &[u8]) -> Cow<'_, str> {
    decode_with_replacements(bytes).0
}

fn decode_with_replacements(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, is_malformed)
}

/// Without a mark, a file's text is in its bytes as they are, and can be searched for there.
pub fn has_byte_order_mark(bytes: &[u8]) -> bool {
    encoding_rs::Encoding::for_bom(bytes).is_some()
}

/// For a file that has come as text already, and may still begin with its mark.
pub fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
