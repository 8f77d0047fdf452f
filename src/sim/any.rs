//! Any of the three ends behind one handle, as C and Python have it.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::{Cable, End, Requester, Simulator};

/// It dereferences to its [`End`].
#[derive(Debug)]
pub enum AnyEnd {
    Responder(Box<Simulator>),
    Requester(Box<Requester>),
    Cable(Box<Cable>),
}

const NO_MEMORY: &str = "a cable has no memory; that is the attached command's";

impl AnyEnd {
    /// Fails if it is another end.
    pub fn responder(&mut self) -> Result<&mut Simulator, String> {
        match self {
            AnyEnd::Responder(responder) => Ok(responder),
            _ => Err("this call is for a responder".to_owned()),
        }
    }

    /// Likewise.
    pub fn requester(&mut self) -> Result<&mut Requester, String> {
        match self {
            AnyEnd::Requester(requester) => Ok(requester),
            _ => Err("this call is for a requester".to_owned()),
        }
    }

    /// Likewise.
    pub fn cable(&mut self) -> Result<&mut Cable, String> {
        match self {
            AnyEnd::Cable(cable) => Ok(cable),
            _ => Err("this call is for a cable".to_owned()),
        }
    }

    /// Reads the region of ours that has this key, as no packet would.
    pub fn read_memory(&self, rkey: u32, va: u64, out: &mut [u8]) -> Result<(), String> {
        match self {
            AnyEnd::Responder(responder) => responder.read_memory(rkey, va, out),
            AnyEnd::Requester(requester) => {
                let (region, offset) = requester.locate(rkey, va)?;
                region.read(offset, out).map_err(|error| error.to_string())
            }
            AnyEnd::Cable(_) => Err(NO_MEMORY.to_owned()),
        }
    }

    /// Writes it likewise.
    pub fn write_memory(&self, rkey: u32, va: u64, data: &[u8]) -> Result<(), String> {
        match self {
            AnyEnd::Responder(responder) => responder.write_memory(rkey, va, data),
            AnyEnd::Requester(requester) => {
                let (region, offset) = requester.locate(rkey, va)?;
                region
                    .write(offset, data)
                    .map_err(|error| error.to_string())
            }
            AnyEnd::Cable(_) => Err(NO_MEMORY.to_owned()),
        }
    }

    /// The rules and causes of the errors. It fails if nothing was tested.
    pub fn finish(&mut self, time: Duration) -> Result<Vec<String>, String> {
        match self {
            AnyEnd::Responder(responder) => Ok(responder
                .finish(time)?
                .into_iter()
                .map(String::from)
                .collect()),
            AnyEnd::Requester(requester) => requester.finish(),
            AnyEnd::Cable(cable) if cable.attached() == 0 && cable.detached() == 0 => {
                Err("no command attached to the cable".to_owned())
            }
            AnyEnd::Cable(_) => Ok(Vec::new()),
        }
    }
}

impl From<Simulator> for AnyEnd {
    fn from(responder: Simulator) -> AnyEnd {
        AnyEnd::Responder(Box::new(responder))
    }
}

impl From<Requester> for AnyEnd {
    fn from(requester: Requester) -> AnyEnd {
        AnyEnd::Requester(Box::new(requester))
    }
}

impl From<Cable> for AnyEnd {
    fn from(cable: Cable) -> AnyEnd {
        AnyEnd::Cable(Box::new(cable))
    }
}

impl Deref for AnyEnd {
    type Target = dyn End;

    fn deref(&self) -> &(dyn End + 'static) {
        match self {
            AnyEnd::Responder(end) => &**end,
            AnyEnd::Requester(end) => &**end,
            AnyEnd::Cable(end) => &**end,
        }
    }
}

impl DerefMut for AnyEnd {
    fn deref_mut(&mut self) -> &mut (dyn End + 'static) {
        match self {
            AnyEnd::Responder(end) => &mut **end,
            AnyEnd::Requester(end) => &mut **end,
            AnyEnd::Cable(end) => &mut **end,
        }
    }
}
