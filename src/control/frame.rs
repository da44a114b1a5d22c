//! A message as bytes: a length of 4 bytes, the message, and the rank of each of its descriptors.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::logic::Message;

pub const LENGTH_BYTES: usize = 4;
const MAX_BYTES: usize = 1 << 28;

/// The frame, and the descriptors that must travel with it.
pub fn encode(mut message: Message) -> (Vec<u8>, Vec<Arc<OwnedFd>>) {
    let (ranks, files): (Vec<_>, _) =
        message.files().map(std::mem::take).unwrap_or_default().into_iter().unzip();
    let mut bytes =
        postcard::to_extend(&(message, ranks), vec![0; LENGTH_BYTES]).expect("plain data");
    let length = u32::try_from(bytes.len() - LENGTH_BYTES).unwrap_or(u32::MAX);
    bytes[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    (bytes, files)
}

/// Takes the first message and its descriptors, if all of it has come.
pub fn take(bytes: &mut &[u8], files: &mut Vec<OwnedFd>) -> io::Result<Option<Message>> {
    let garbled =
        || io::Error::new(ErrorKind::InvalidData, "it sent a message that makes no sense");
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = Some(u32::from_le_bytes(*length) as usize).filter(|&length| length <= MAX_BYTES);
    let Some((frame, rest)) = rest.split_at_checked(length.ok_or_else(garbled)?) else {
        return Ok(None);
    };
    *bytes = rest;
    let (mut message, ranks): (Message, Vec<u32>) =
        postcard::from_bytes(frame).map_err(|_| garbled())?;
    if !message.makes_sense() {
        return Err(garbled());
    }
    let own = files.drain(..ranks.len().min(files.len())).map(Arc::new);
    if let Some(place) = message.files() {
        *place = ranks.into_iter().zip(own).collect();
    }
    Ok(Some(message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::{Code, Error};
    use crate::control::Status;

    fn crosses(message: Message) -> bool {
        take(&mut &encode(message).0[..], &mut Vec::new()).is_ok_and(|taken| taken.is_some())
    }

    #[test]
    fn a_status_cannot_claim_billions_of_ranks_or_name_one_that_it_lacks() {
        let status = |ranks, gone| {
            let (positions, gone) = (Vec::new(), vec![gone]);
            Message::Statuses(vec![Status {
                identity: Arc::default(),
                ranks,
                positions,
                gone,
                failure: None,
            }])
        };
        assert!(crosses(status(100_000, 99_999)));
        assert!(!crosses(status(u32::MAX, 0)) && !crosses(status(4, 4)));
    }

    #[test]
    fn a_failure_cannot_pass_for_work_in_progress() {
        let refusal = |code| Message::Refusal(Error::new(code, "no"));
        assert!(crosses(refusal(Code::Timeout)) && !crosses(refusal(Code::InProgress)));
    }
}
