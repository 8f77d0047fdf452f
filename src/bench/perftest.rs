//! Sets up a perftest test, by handshake or from fixed numbers, and runs it at each size.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::control::{Control, Talk, connect_soon};
use super::runs::{Figures, Lane, Rig};
use super::{Fixed, fixed_qp, peer_timeout};
use crate::connect::handshake::{Abilities, ClientStep, QKEY, QpRecord, Report, Test, Verb};
use crate::verbs::{
    Access, Address, Attributes, CmOptions, Destination, Device, Mtu, QueuePair, Remote, Transport,
};
use crate::wire::{Gid, Psn, Qpn};

const READ_DEPTH: u8 = 16;

/// How the two ends learn each other's numbers.
#[derive(Clone, Debug)]
pub enum Connect {
    Tcp,
    Cm,
    Fixed(Fixed),
}

#[derive(Clone, Debug)]
pub struct Bench {
    pub test: Test,
    pub way: Connect,
    pub server: SocketAddr,
    /// Our GID. Without it, our address that is most like the server's.
    pub source: Option<IpAddr>,
    pub mtu: Option<Mtu>,
    /// How many messages each queue pair has outstanding.
    pub depth: usize,
    pub ack_timeout: u8,
    pub checks: bool,
    /// Exchange options with a server that can.
    pub negotiates: bool,
}

/// What a test tells while it runs.
#[derive(Clone, Debug)]
pub enum Progress {
    Note(String),
    /// The result at one size.
    Result(Figures),
}

impl Bench {
    /// What cannot work is refused before anything is sent.
    pub fn validate(&self) -> Result<()> {
        let (test, transport) = (&self.test, self.transport());
        let is_by_cm = match &self.way {
            Connect::Fixed(fixed) => fixed.qps.is_empty(),
            way => matches!(way, Connect::Cm),
        };
        let is_allowed = match transport {
            Transport::Rc => true,
            Transport::Uc => !test.verb.is_read_or_atomic() && !is_by_cm,
            Transport::Ud => test.verb == Verb::Send && matches!(self.way, Connect::Tcp),
            _ => false,
        };
        ensure!(
            is_allowed,
            "this test cannot be run on {transport} with these options"
        );
        ensure!(
            test.verb != Verb::Atomic || test.size == 8,
            "an atomic has 8 bytes"
        );
        ensure!(
            test.bandwidth || !test.bidirectional,
            "-b is for bandwidth tests"
        );
        ensure!(
            !test.bidirectional || !matches!(self.way, Connect::Fixed(_)),
            "-b needs a handshake, in which the server learns our numbers"
        );
        ensure!(test.bandwidth || test.qps == 1, "a latency test has one QP");
        ensure!(
            !self.checks
                || (transport == Transport::Rc && test.verb != Verb::Send)
                || !test.bandwidth,
            "--check: nothing comes back in this test; send_lat checks SENDs"
        );
        if let Connect::Fixed(fixed) = &self.way {
            let needs = test.size * test.qps as u64;
            match &fixed.region {
                _ if test.verb == Verb::Send => {}
                None => bail!("a {} test needs --mr", test.verb.name()),
                Some(region) => ensure!(
                    needs <= region.len,
                    "the test needs {needs} bytes, and --mr has {}",
                    region.len
                ),
            }
        }
        Ok(())
    }

    /// What the server may do to our memory.
    pub(super) fn remote_access(&self) -> Access {
        match self.test.bidirectional {
            true => Access::REMOTE,
            false => Access::REMOTE_WRITE,
        }
    }

    fn transport(&self) -> Transport {
        self.test.transport.unwrap_or(Transport::Rc)
    }

    pub fn run(&self, device: &Device, report: &mut dyn FnMut(Progress)) -> Result<()> {
        let mtu = self.mtu.unwrap_or(device.mtu());
        let control = match &self.way {
            Connect::Fixed(fixed) => return self.run_fixed(device, fixed, report),
            Connect::Tcp => Control::tcp(self.server)?,
            Connect::Cm => Control::over_cm(device, self.server, &self.cm_options(device, mtu))?,
        };
        let read_depth = READ_DEPTH;
        let mut talk = Talk::new(control, Abilities { mtu, read_depth }, self.test);
        if !self.negotiates {
            talk.client.pose_as_stock();
        }
        let ClientStep::CreateQps {
            count,
            mtu,
            page_size,
        } = talk.next_step()?
        else {
            bail!("the handshake did not ask for queue pairs");
        };
        talk.client
            .caveat()
            .into_iter()
            .for_each(|caveat| report(Progress::Note(caveat)));
        let mut rig = Rig::new(device, self, count, page_size as usize)?;
        let (mut qps, mut psns) = (Vec::new(), Vec::new());
        for index in 0..count {
            let (qp, psn) = (rig.create_qp()?, Psn::new(fastrand::u32(..)));
            if matches!(self.way, Connect::Cm) {
                connect_soon(device, &qp, self.server, &self.cm_options(device, mtu))?;
            }
            let inbox = rig.inbox(index);
            talk.client.provide(QpRecord {
                qpn: Qpn::new(qp.qpn()),
                psn,
                rkey: inbox.key(),
                va: inbox.address(),
                gid: Gid::from(self.source(device)?),
                out_reads: 0,
            });
            qps.push(qp);
            psns.push(psn);
        }
        let mut our_half = None;
        loop {
            match talk.next_step()? {
                ClientStep::ConnectQps(records) => {
                    for ((qp, psn), record) in qps.drain(..).zip(&psns).zip(&records) {
                        rig.lanes.push(self.connect(device, qp, *psn, record, mtu)?);
                    }
                }
                ClientStep::PostReceives { .. } => rig.post_receives()?,
                ClientStep::Run { size } => {
                    let figures = rig.run(size as usize, true)?;
                    let rate = figures.messages_per_second;
                    talk.client.finish_run(Report::new(
                        size,
                        figures.messages,
                        rate,
                        self.test.gigabits,
                    ));
                    match self.test.bidirectional {
                        true => our_half = Some(figures),
                        false => report(Progress::Result(figures)),
                    }
                }
                ClientStep::ServerReport(theirs) => {
                    let ours = our_half
                        .take()
                        .context("the server reports before the test")?;
                    report(Progress::Result(ours.with_server(&theirs)));
                    if theirs.is_in_gigabits() != self.test.gigabits && ours.size == self.test.size
                    {
                        report(Progress::Note(
                            "the sum that the server prints is wrong: give --report_gbits to both sides or to neither".to_owned(),
                        ));
                    }
                }
                _ => return Ok(()),
            }
        }
    }

    fn source(&self, device: &Device) -> Result<IpAddr> {
        Ok(device.source_for(self.server.ip(), self.source)?)
    }

    fn cm_options(&self, device: &Device, mtu: Mtu) -> CmOptions {
        // A stock server refuses more than its test needs.
        let reads =
            self.test.verb.is_read_or_atomic() || (self.checks && self.test.verb == Verb::Write);
        let depth = if reads { READ_DEPTH } else { 0 };
        let options = CmOptions::new()
            .timeout(peer_timeout(device))
            .mtu(mtu)
            .ack_timeout(self.ack_timeout);
        let options = options.initiator_depth(depth).responder_depth(depth);
        self.source.into_iter().fold(options, CmOptions::source)
    }

    fn attributes(&self, device: &Device, peer: IpAddr) -> Result<Attributes> {
        let address = Address::new(peer).source(self.source(device)?);
        Ok(Attributes::new()
            .address(address)
            .ack_timeout(self.ack_timeout))
    }

    fn connect(
        &self,
        device: &Device,
        qp: QueuePair,
        psn: Psn,
        theirs: &QpRecord,
        mtu: Mtu,
    ) -> Result<Lane> {
        let (peer, peer_qpn) = (theirs.gid.ip(), theirs.qpn.value());
        if !matches!(self.way, Connect::Cm) {
            let attributes = (self.attributes(device, peer)?.peer_qpn(peer_qpn))
                .mtu(mtu)
                .qkey(QKEY)
                .access(self.remote_access())
                .send_psn(psn.value())
                .receive_psn(theirs.psn.value())
                .initiator_depth(theirs.out_reads.clamp(1, READ_DEPTH.into()) as u8);
            (qp.activate(&attributes)).with_context(|| {
                format!("the server announced GID {peer}; its -x and our --source must agree")
            })?;
        }
        Ok(Lane {
            remote: Remote::new(theirs.va, theirs.rkey),
            destination: (qp.transport() == Transport::Ud)
                .then(|| Destination::new(peer, peer_qpn)),
            qp,
        })
    }

    fn run_fixed(
        &self,
        device: &Device,
        fixed: &Fixed,
        report: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut rig = Rig::new(device, self, self.test.qps as usize, 0)?;
        let start =
            (fixed.region.as_ref()).map_or(Remote::new(0, 0), |r| Remote::new(r.va, r.rkey));
        for index in 0..self.test.qps as usize {
            let qp = if let Some(spec) = fixed.qps.get(index) {
                let attributes = self.attributes(device, self.server.ip())?;
                fixed_qp(&rig.domain, rig.qp_options(), spec, attributes)?
            } else {
                let (qp, mtu) = (rig.create_qp()?, self.mtu.unwrap_or(device.mtu()));
                qp.connect(self.server, &self.cm_options(device, mtu))?;
                qp
            };
            rig.lanes.push(Lane {
                qp,
                remote: start.offset(index * self.test.size as usize),
                destination: None,
            });
        }
        for size in self.test.sizes() {
            report(Progress::Result(rig.run(size as usize, false)?));
        }
        Ok(())
    }
}
