//! rping's client, and the same round trip of data for a responder that has fixed numbers.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Fixed, completion_timeout, fixed_qp, peer_timeout, same_data};
use crate::connect::rping::{MESSAGE_LEN, ping_data, write_buffer};
use crate::verbs::{
    Access, Address, Attributes, CmOptions, CompletionQueue, Device, Mtu, QpOptions, QueuePair,
    ReceiveRequest, Region, Remote, SendRequest, Transport, WorkKind,
};
use crate::wire::Reth;

/// The options of a run of pings.
#[derive(Clone, Debug)]
pub struct Ping {
    pub server: SocketAddr,
    pub source: Option<IpAddr>,
    pub fixed: Option<Fixed>,
    pub mtu: Option<Mtu>,
    pub size: usize,
    pub count: u64,
    pub ack_timeout: u8,
}

/// One ping that came back intact.
#[derive(Clone, Copy, Debug)]
pub struct Pong {
    pub number: u64,
    pub time: Duration,
}

struct Ends {
    qp: QueuePair,
    cq: CompletionQueue,
    /// The source, the sink, and room for a message.
    memory: Region,
    size: usize,
    timeout: Duration,
}

impl Ping {
    /// Every ping's data is compared when it is back.
    pub fn run(&self, device: &Device, report: &mut dyn FnMut(Pong)) -> Result<()> {
        let region = self.fixed.as_ref().and_then(|fixed| fixed.region.as_ref());
        if let Some(len) = region.map(|region| region.len) {
            ensure!(
                self.size as u64 <= len,
                "a ping has {} bytes, and --mr {len}",
                self.size
            );
        }
        let (ends, runtime) = (self.connect(device)?, device.runtime());
        for number in 0..self.count {
            let data = ping_data(number, self.size);
            ends.memory.write(0, &data)?;
            ends.memory.write(self.size, &vec![0xff; self.size])?;
            let start = runtime.now();
            match region {
                Some(region) => ends.write_and_read(Remote::new(region.va, region.rkey)),
                None => ends.offer(0).and_then(|()| ends.offer(self.size)),
            }
            .with_context(|| format!("ping {number}"))?;
            let time = runtime.now() - start;
            let back = ends.memory.to_vec(self.size, self.size)?;
            same_data(&format!("the answer to ping {number}"), &back, &data)?;
            report(Pong { number, time });
        }
        Ok(())
    }

    fn connect(&self, device: &Device) -> Result<Ends> {
        let (domain, cq) = (device.create_domain(), device.create_cq(16)?);
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let memory = domain.register(2 * self.size + MESSAGE_LEN, access)?;
        let options = QpOptions::new(Transport::Rc, &cq);
        let qp = if let Some(spec) = self.fixed.as_ref().and_then(|fixed| fixed.qps.first()) {
            let address =
                (self.source.into_iter()).fold(Address::new(self.server.ip()), Address::source);
            let attributes = Attributes::new()
                .address(address)
                .ack_timeout(self.ack_timeout);
            fixed_qp(&domain, options, spec, attributes)?
        } else {
            let (qp, mtu) = (
                domain.create_qp(&options)?,
                self.mtu.unwrap_or(device.mtu()),
            );
            let cm = CmOptions::new()
                .timeout(peer_timeout(device))
                .mtu(mtu)
                .ack_timeout(self.ack_timeout);
            let cm = self.source.into_iter().fold(cm, CmOptions::source);
            qp.connect(self.server, &cm.initiator_depth(1).responder_depth(1))?;
            qp
        };
        let size = self.size;
        Ok(Ends {
            qp,
            cq,
            memory,
            size,
            timeout: completion_timeout(&device.runtime(), self.ack_timeout),
        })
    }
}

impl Ends {
    /// Describes a buffer to the server, and waits until it says that it has used it.
    fn offer(&self, offset: usize) -> Result<()> {
        let place = self.memory.remote(offset);
        let message = write_buffer(Reth {
            va: place.address(),
            rkey: place.key(),
            len: self.size as u32,
        });
        let inbox = self.memory.slice(2 * self.size, MESSAGE_LEN);
        self.qp.post_receive(&[ReceiveRequest::new(inbox)])?;
        self.qp.post_send(&[SendRequest::send_inline(&message)])?;
        while self.cq.wait(self.timeout)?.into_result()?.kind() != WorkKind::Receive {}
        Ok(())
    }

    fn write_and_read(&self, at: Remote) -> Result<()> {
        let [source, sink] = [0, self.size].map(|offset| self.memory.slice(offset, self.size));
        let write = SendRequest::write(source, at).signaled(false);
        self.qp.post_send(&[write, SendRequest::read(sink, at)])?;
        self.cq.wait(self.timeout)?.into_result()?;
        Ok(())
    }
}
