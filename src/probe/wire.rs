//! The way to the responder.

use std::time::Duration;

use anyhow::Result;
use softroce_io::{Attachment, Runtime};

use super::frames::Ends;
use super::tap::Tap;
use crate::endpoint::Medium;
use crate::link::Link;
use crate::verbs::DeviceOptions;

/// Carries the probe's frames to the responder and back.
pub trait Wire {
    fn ends(&self) -> Ends;

    fn send(&mut self, frame: &[u8]) -> Result<()>;

    /// The next RoCE frame for the sender, unless none comes within `wait`.
    fn receive(&mut self, wait: Duration) -> Result<Option<Vec<u8>>>;
}

/// A wire through a device.
#[derive(Debug)]
pub struct OnDevice {
    tap: Tap,
    ends: Ends,
}

impl OnDevice {
    /// On a device of its own.
    pub fn on_link(link: impl Link + 'static, ends: Ends) -> Result<OnDevice> {
        let peer = Some(ends.target.mac);
        let medium = Medium::PointToPoint { peer };
        let link = Attachment::new(Box::new(link), medium, vec![ends.sender.ip]);
        let device = DeviceOptions::new().start(link, &Runtime::realtime())?;
        let tap = Tap::new(&device);
        Ok(OnDevice { tap, ends })
    }
}

impl Wire for OnDevice {
    fn ends(&self) -> Ends {
        self.ends
    }

    fn send(&mut self, frame: &[u8]) -> Result<()> {
        self.tap.send(frame)
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Vec<u8>>> {
        self.tap.receive(&self.ends, wait)
    }
}
