//! The ways to a fresh queue pair of the responder under test.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::bench::PEER_TIMEOUT;
use crate::bench::control::{Control, Talk, connect_soon};
use crate::connect::handshake::{Abilities, ClientStep, QpRecord, Report, Test, Verb};
use crate::connect::spec::{QpSpec, RegionSpec};
use crate::endpoint::Medium;
use crate::endpoint::framer::Marking;
use crate::probe::{Ends, Numbers, SENDER_QPN, Station, Tap};
use crate::rules::Access;
use crate::verbs::raw::RawDevice;
use crate::verbs::{CmOptions, Device, QpOptions, QueuePair, Transport};
use crate::wire::{Mac, Mtu, Psn, Qpn, Vlans};

/// What perftest registers for a bandwidth test with its own default size.
const PERFTEST_SIZE: u64 = 65_536;
/// The message size of a send_lat server on UC: two packets of any path MTU. On UD it is the MTU.
const LATENCY_SIZE: u64 = 8192;

/// How the probe gets a queue pair of the responder.
#[derive(Clone, Debug)]
pub enum Connect {
    /// The verb is that of the server's test. Without one, it allows everything.
    Perftest {
        verb: Option<Verb>,
        over_cm: bool,
        /// For UC and UD the test is send_lat, whose server replies to each message.
        transport: Transport,
    },
    Cm(RegionSpec),
    /// Each RC queue pair serves until a case ends it. The command makes them all fresh again.
    Fixed {
        qps: Vec<QpSpec>,
        /// UD needs none.
        region: Option<RegionSpec>,
        reset: Option<String>,
    },
}

/// The responder under test.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Our GID, if it is not to be the closest of the device's.
    pub source: Option<IpAddr>,
    /// Where handshakes go.
    pub server: SocketAddr,
    /// Where every packet goes.
    pub gid: IpAddr,
    pub mac: Option<Mac>,
    pub mtu: Option<Mtu>,
    pub marking: Marking,
    pub way: Connect,
}

/// What the responder offers on every connection.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub qp_access: Access,
    pub region_access: Access,
    /// `None` if that is not known.
    pub has_receives: Option<bool>,
    /// If its very edges are known.
    pub region_len: Option<u64>,
}

#[derive(Debug)]
pub struct Connection {
    pub transport: Transport,
    pub qkey: u32,
    pub numbers: Numbers,
    pub own_qpn: Qpn,
    pub psn: Psn,
    pub mtu: Mtu,
    pub offer: Offer,
    /// What may explain a failure, of a server that is perftest.
    caveat: Option<String>,
    _talk: Option<Running>,
    _qp: Option<QueuePair>,
}

impl Connection {
    /// Whether a queue pair of our device responds to the peer's own requests.
    pub fn has_own_qp(&self) -> bool {
        self._qp.is_some()
    }

    /// How many messages a latency server awaits before it ends.
    pub fn messages_awaited(&self) -> u64 {
        let is_latency = self._talk.is_some() && self.transport != Transport::Rc;
        u64::from(is_latency) * Test::new(Verb::Send, false).iterations
    }
}

/// A handshake that has reached the test itself.
#[derive(Debug)]
struct Running {
    talk: Talk,
    over_cm: bool,
}

impl Drop for Running {
    /// A stock server sees a TCP connection close, but waits for ever on one that CM made.
    fn drop(&mut self) {
        if self.over_cm {
            self.talk.client.finish_run(Report::default());
            self.talk.next_step().ok();
        }
    }
}

#[derive(Debug)]
pub struct Connector<'a> {
    pub peer: &'a Peer,
    pub tap: &'a Tap,
    pub ends: Ends,
    /// The longest that a response may take, if the user has said so.
    pub wait: Option<Duration>,
    /// How long a plain request took on the latest connection.
    pub usual_delay: Duration,
    /// That of the latest connection.
    pub caveat: Option<String>,
    mtu: Mtu,
    /// Its link carries no headers of our making.
    pub is_on_udp: bool,
    device: &'a Device,
    /// Where the answers go, unless the connection says otherwise.
    first_qpn: u32,
    made: u32,
}

impl<'a> Connector<'a> {
    pub fn new(peer: &'a Peer, tap: &'a Tap, wait: Option<Duration>) -> Result<Connector<'a>> {
        let device = tap.device();
        let (raw, ip) = (
            RawDevice::new(device.clone()),
            device.source_for(peer.gid, peer.source)?,
        );
        if peer.mac.is_none() {
            raw.find_way(peer.gid)?;
        }
        let (own_mac, hop, slot, is_on_udp) = raw.with(|driver| {
            if driver.endpoint.pace().unit.is_some() {
                driver.endpoint.management.manager.use_short_timeouts();
            }
            let network = &driver.endpoint.network;
            let is_remote = !network.is_own(peer.gid) || network.slot.is_none();
            let is_on_udp = matches!(network.medium(), Medium::Udp) && is_remote;
            let own_mac = network.identity.mac.unwrap_or_default();
            (
                own_mac,
                network.framer.hop(peer.gid),
                network.slot,
                is_on_udp,
            )
        });
        let mac = (peer.mac.or(hop.map(|hop| hop.next_mac))).context("its MAC is not known")?;
        let vlans = hop.map_or(Vlans::NONE, |hop| hop.vlans);
        Ok(Connector {
            peer,
            tap,
            wait,
            ends: Ends {
                sender: Station { mac: own_mac, ip },
                target: Station { mac, ip: peer.gid },
                vlans: vlans.with_priority(peer.marking.vlan_priority.unwrap_or(0)),
                traffic_class: peer.marking.traffic_class.unwrap_or(0),
            },
            mtu: peer.mtu.unwrap_or(device.mtu()),
            is_on_udp,
            device,
            first_qpn: slot.map_or(SENDER_QPN.value(), |slot| {
                u32::from(slot) << 16 | SENDER_QPN.value() & 0xffff
            }),
            usual_delay: Duration::ZERO,
            caveat: None,
            made: 0,
        })
    }

    /// The queue pairs of this transport that the user has declared.
    fn declared(&self, transport: Transport) -> Vec<&'a QpSpec> {
        let Connect::Fixed { qps, .. } = &self.peer.way else {
            return Vec::new();
        };
        qps.iter().filter(|qp| qp.transport == transport).collect()
    }

    pub fn declared_mtu(&self, transport: Transport) -> Option<Mtu> {
        Some((self.declared(transport).first()?.mtu).unwrap_or(QpSpec::DEFAULT_MTU))
    }

    /// `None` if the responder has no queue pair of this transport.
    pub fn offer(&self, transport: Transport) -> Option<Offer> {
        match &self.peer.way {
            Connect::Perftest {
                verb,
                transport: served,
                ..
            } => {
                let access = verb.map_or(Access::REMOTE, Verb::access);
                (*served == transport).then(|| Offer {
                    qp_access: access,
                    region_access: access,
                    has_receives: verb.is_none_or(Verb::takes_receives).then_some(true),
                    region_len: None,
                })
            }
            Connect::Cm(region) => (transport == Transport::Rc).then_some(Offer {
                qp_access: Access::REMOTE,
                region_access: region.access,
                has_receives: None,
                region_len: Some(region.len),
            }),
            Connect::Fixed { region, .. } => self.declared(transport).first().map(|qp| Offer {
                qp_access: qp.access,
                region_access: region.as_ref().map_or(Access::empty(), |it| it.access),
                has_receives: (qp.receives).map_or(Some(true), |n| (n == 0).then_some(false)),
                region_len: region.as_ref().map(|region| region.len),
            }),
        }
    }

    /// Only in perftest's TCP handshake does the sender pick the first PSN.
    pub fn picks_psn(&self) -> bool {
        matches!(self.peer.way, Connect::Perftest { over_cm: false, .. })
    }

    /// Whether there is no end to fresh queue pairs.
    pub fn can_always_connect(&self) -> bool {
        !matches!(self.peer.way, Connect::Fixed { reset: None, .. })
    }

    pub fn can_connect(&self) -> bool {
        self.can_always_connect() || (self.made as usize) < self.declared(Transport::Rc).len()
    }

    /// The one UC or UD queue pair, which no case ends.
    pub fn connect_unreliable(&mut self, transport: Transport) -> Result<Connection> {
        match self.declared(transport).first() {
            Some(spec) => self.of_spec(spec),
            None => self.connect(None),
        }
    }

    pub fn connect(&mut self, first_psn: Option<Psn>) -> Result<Connection> {
        let runtime = self.device.runtime();
        let start = runtime.now();
        // A stock server ends with its connection, and takes a moment to be started again.
        let connection = loop {
            let attempt = self.attempt(first_psn);
            self.tap.check_link()?;
            match attempt {
                Err(_)
                    if self.made > 0
                        && runtime.now() - start < self.tap.scaled(PEER_TIMEOUT)
                        && !matches!(self.peer.way, Connect::Fixed { .. }) =>
                {
                    runtime.sleep(self.tap.scaled(Duration::from_millis(100)));
                }
                Err(error) if self.made > 0 && !matches!(self.peer.way, Connect::Fixed { .. }) => {
                    return Err(error.context(match self.peer.way {
                        Connect::Cm(_) => "the responder accepts no further connection",
                        _ => "the server did not come back; run a stock one in a loop",
                    }));
                }
                result => break result?,
            }
        };
        self.made += 1;
        self.caveat.clone_from(&connection.caveat);
        Ok(connection)
    }

    fn attempt(&self, first_psn: Option<Psn>) -> Result<Connection> {
        match &self.peer.way {
            Connect::Perftest {
                verb,
                over_cm,
                transport,
            } => self.shake_hands((*verb, *transport), *over_cm, first_psn),
            Connect::Cm(region) => {
                let qp = self.connect_by_cm()?;
                self.of_cm(qp, numbers(Qpn::default(), Some(region)))
            }
            Connect::Fixed { reset, .. } => {
                let qps = self.declared(Transport::Rc);
                let index = self.made as usize % qps.len();
                if let Some(command) = reset.as_ref().filter(|_| index == 0 && self.made > 0) {
                    let status = Command::new("sh").args(["-c", command]).status()?;
                    ensure!(status.success(), "--reset failed ({status})");
                }
                self.of_spec(qps[index])
            }
        }
    }

    fn of_spec(&self, spec: &QpSpec) -> Result<Connection> {
        let region = match &self.peer.way {
            Connect::Fixed { region, .. } => region.as_ref(),
            _ => None,
        };
        let theirs = (spec.transport, numbers(spec.qpn, region));
        let mtu = spec.mtu.unwrap_or(QpSpec::DEFAULT_MTU);
        Ok(Connection {
            qkey: spec.qkey,
            ..self.connection(theirs, spec.peer_qpn, spec.psn, mtu)?
        })
    }

    fn connection(
        &self,
        (transport, numbers): (Transport, Numbers),
        own_qpn: Qpn,
        psn: Psn,
        mtu: Mtu,
    ) -> Result<Connection> {
        Ok(Connection {
            transport,
            qkey: QpSpec::DEFAULT_QKEY,
            numbers,
            own_qpn,
            psn,
            mtu,
            offer: self.offer(transport).context("no such queue pair")?,
            caveat: None,
            _qp: None,
            _talk: None,
        })
    }

    fn cm_options(&self) -> CmOptions {
        let options = CmOptions::new().timeout(self.tap.scaled(PEER_TIMEOUT));
        options.mtu(self.mtu).source(self.ends.sender.ip)
    }

    fn connect_by_cm(&self) -> Result<QueuePair> {
        let device = self.device;
        let options = QpOptions::new(Transport::Rc, &device.create_cq(1)?);
        let qp = device.create_domain().create_qp(&options)?;
        connect_soon(device, &qp, self.peer.server, &self.cm_options())?;
        Ok(qp)
    }

    /// The queue pair only holds the connection: it sends nothing, and ignores the answers.
    fn of_cm(&self, qp: QueuePair, region: Numbers) -> Result<Connection> {
        let status = qp.status();
        let qpn = Qpn::new(status.peer().context("no peer")?.1);
        let (own, psn) = (Qpn::new(qp.qpn()), Psn::new(status.send_psn()));
        Ok(Connection {
            _qp: Some(qp),
            ..self.connection(
                (Transport::Rc, Numbers { qpn, ..region }),
                own,
                psn,
                status.mtu(),
            )?
        })
    }

    fn shake_hands(
        &self,
        (verb, transport): (Option<Verb>, Transport),
        over_cm: bool,
        psn: Option<Psn>,
    ) -> Result<Connection> {
        let control = match over_cm {
            true => Control::over_cm(self.device, self.peer.server, &self.cm_options())?,
            false => Control::tcp(self.peer.server)?,
        };
        let test = match transport {
            Transport::Rc => Test::new(verb.unwrap_or(Verb::Write), true),
            _ => Test {
                transport: Some(transport),
                size: match transport {
                    Transport::Ud => self.mtu.bytes().into(),
                    _ => LATENCY_SIZE,
                },
                ..Test::new(Verb::Send, false)
            },
        };
        let mut talk = Talk::new(
            control,
            Abilities {
                mtu: self.mtu,
                read_depth: 4,
            },
            test,
        );
        talk.client.pose_as_stock();
        let ClientStep::CreateQps { mtu, .. } = talk.next_step()? else {
            bail!("the handshake did not ask for a queue pair");
        };
        let qp = over_cm.then(|| self.connect_by_cm()).transpose()?;
        let own_qpn = Qpn::new(self.first_qpn + self.made);
        let psn = psn.unwrap_or(Psn::new(0x12_3456));
        talk.client.provide(QpRecord {
            qpn: own_qpn,
            psn,
            gid: self.ends.sender.ip.into(),
            ..QpRecord::default()
        });
        let mut theirs = None;
        loop {
            match talk.next_step()? {
                ClientStep::ConnectQps(records) => theirs = records.first().copied(),
                ClientStep::PostReceives { .. } => {}
                _ => break,
            }
        }
        let QpRecord {
            qpn, va, rkey, gid, ..
        } = theirs.context("the server gave no numbers")?;
        let numbers = Numbers { qpn, va, rkey };
        let connection = match qp {
            Some(qp) => self.of_cm(qp, numbers)?,
            None if gid.ip() == self.peer.gid => {
                self.connection((transport, numbers), own_qpn, psn, mtu)?
            }
            None => bail!(
                "the server announces the GID {gid}, and we send only to {}; give --gid if that is meant",
                self.peer.gid
            ),
        };
        Ok(Connection {
            caveat: talk.client.caveat(),
            _talk: Some(Running { talk, over_cm }),
            ..connection
        })
    }
}

fn numbers(qpn: Qpn, region: Option<&RegionSpec>) -> Numbers {
    let (va, rkey) = region.map_or((0, 0), |region| (region.va, region.rkey));
    Numbers { qpn, va, rkey }
}

impl Offer {
    pub fn allows(&self, right: Access) -> bool {
        (self.qp_access & self.region_access).contains(right)
    }

    /// How much of the region may be used.
    pub fn usable_len(&self) -> u64 {
        self.region_len.unwrap_or(PERFTEST_SIZE)
    }
}
