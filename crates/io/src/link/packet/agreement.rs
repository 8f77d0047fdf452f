//! How a link learns that its peer is softroce, and so takes frames that offload has joined.
//!
//! It asks in a frame to a multicast group that only softroce is in, and so no frame for the peer
//! changes before the peer has said yes. That holds for a short time, since another program may
//! take the peer's place.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::endpoint::events::since_1970;
use crate::link::{Batch, Interface, MACS_LEN};
use crate::wire::{Frame, Gid, Ip, Mac, Mtu, ROCE_PORT, Start, Vlan};

pub const GROUP: Mac = Mac(*b"\x03sroce");
/// The first of the two that IEEE 802 leaves to local use.
pub const ETHER_TYPE: u16 = 0x88b5;
/// Ends each message, with the version of its layout.
const SIGNATURE: &[u8] = b"softroce joined frames 1";

/// From the question on. It is less than one program takes to end and the next to start.
const VALIDITY: Duration = Duration::from_millis(25);
/// Between questions. It doubles while nobody answers.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const ADDRESSES_KEPT: Duration = Duration::from_secs(1);
const MOST_PEERS: usize = 1024;

/// A next hop and an address: a router that runs softroce does not speak for what is behind it.
type Peer = (Mac, IpAddr);

#[derive(Clone, Copy, Debug)]
struct Agreement {
    ends: SystemTime,
    next_question: SystemTime,
    pause: Duration,
}

#[derive(Debug)]
pub struct Agreements {
    pub now: SystemTime,
    /// Questions and answers that are yet to be sent.
    pub outbox: Batch,
    asked: FxHashMap<Peer, Agreement>,
    /// With whom we have agreed, either way, since the owner was last told.
    new: Vec<IpAddr>,
    /// Whom we have said yes to.
    senders: FxHashSet<Mac>,
    /// The kernel's, and when they are next read.
    addresses: (Vec<IpAddr>, SystemTime),
}

/// Before Linux 6.2, a packet socket drops joined frames.
static KERNEL_TAKES_THEM: LazyLock<bool> = LazyLock::new(|| {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers = release
        .split(['.', '-'])
        .map_while(|it| it.parse::<u32>().ok());
    numbers.take(2).ge([6, 2])
});

/// Whether a frame is for a MAC that no maker of hardware has assigned.
#[inline]
pub fn may_be_for_softroce(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 0b11 == 0b10)
}

impl Agreements {
    pub fn new() -> Agreements {
        Agreements {
            now: SystemTime::UNIX_EPOCH,
            outbox: Batch::new(),
            asked: FxHashMap::default(),
            new: Vec::new(),
            senders: FxHashSet::default(),
            addresses: (Vec::new(), SystemTime::UNIX_EPOCH),
        }
    }

    /// Whether the peer of this frame takes joined frames now. It is asked if that is due.
    pub fn allows(&mut self, frame: &[u8], ip: &Ip, mtu: usize) -> bool {
        let asked = (mac_at(frame, 0), ip.destination);
        if self.asked.len() > MOST_PEERS {
            self.asked.clear();
        }
        let agreement = self.asked.entry(asked).or_insert(Agreement {
            ends: self.now,
            next_question: self.now,
            pause: SHORTEST_PAUSE,
        });
        let (holds, is_due) = (
            self.now < agreement.ends,
            self.now >= agreement.next_question,
        );
        if is_due {
            agreement.next_question = self.now + agreement.pause;
            agreement.pause = LONGEST_PAUSE.min(2 * agreement.pause);
            let question = Message {
                from: mac_at(frame, 6),
                tags: &frame[MACS_LEN..ip.offset - 2],
                is_question: true,
                asked,
                asker: ip.source,
                time: since_1970(self.now).as_micros() as u64,
            };
            // A veth or a bridge holds no joined frame against its MTU. The question is as long as a
            // packet can be, so that a link which is too small for one still shows it.
            let longest = mtu.min(Mtu::Mtu4096.link_mtu_needed() as usize);
            self.outbox.push(&question.frame(GROUP, longest));
        }
        holds
    }

    #[inline]
    pub fn take_new(&mut self) -> Option<(IpAddr, Duration)> {
        Some((self.new.pop()?, VALIDITY))
    }

    /// Whether we have said yes to anybody.
    pub fn has_senders(&self) -> bool {
        !self.senders.is_empty()
    }

    /// Whether the frame's sender may have joined it, and so left its UDP checksum to an offload.
    #[inline]
    pub fn is_from_sender(&self, frame: &[u8]) -> bool {
        self.has_senders() && self.senders.contains(&mac_at(frame, 6))
    }

    /// Takes a frame if it is a question or an answer, and says whether it was. `own_mac` is that
    /// of a link with addresses of its own.
    #[inline]
    pub fn take(&mut self, frame: &[u8], interface: &Interface, own_mac: Option<Mac>) -> bool {
        let message = Message::parse(frame);
        message
            .inspect(|it| self.take_message(it, interface, own_mac))
            .is_some()
    }

    #[cold]
    fn take_message(&mut self, message: &Message<'_>, interface: &Interface, own_mac: Option<Mac>) {
        let (mac, address) = message.asked;
        let own = own_mac.unwrap_or(interface.mac);
        let partner = if !message.is_question {
            let Some(agreement) = self.asked.get_mut(&message.asked) else {
                return;
            };
            let asked = SystemTime::UNIX_EPOCH
                + since_1970(self.now).min(Duration::from_micros(message.time));
            *agreement = Agreement {
                ends: agreement.ends.max(asked + VALIDITY),
                next_question: asked + SHORTEST_PAUSE,
                pause: SHORTEST_PAUSE,
            };
            address
        } else if mac == own
            && *KERNEL_TAKES_THEM
            && (own_mac.is_some() || self.has_address(interface, address))
        {
            if self.senders.len() > MOST_PEERS {
                self.senders.clear();
            }
            self.senders.insert(message.from);
            let yes = Message {
                from: own,
                is_question: false,
                ..*message
            };
            self.outbox.push(&yes.frame(message.from, 0));
            message.asker
        } else {
            return;
        };
        if self.new.len() < MOST_PEERS {
            self.new.push(partner);
        }
    }

    fn has_address(&mut self, interface: &Interface, address: IpAddr) -> bool {
        let (known, next_reading) = &mut self.addresses;
        if self.now >= *next_reading {
            *known = Vec::from_iter(interface.addresses().into_iter().map(|(own, _)| own));
            *next_reading = self.now + ADDRESSES_KEPT;
        }
        known.contains(&address)
    }
}

/// A question, or the yes to it.
#[derive(Clone, Copy, Debug)]
struct Message<'a> {
    from: Mac,
    tags: &'a [u8],
    is_question: bool,
    asked: Peer,
    asker: IpAddr,
    /// When the question was asked, in microseconds since 1970 by the asker's clock.
    time: u64,
}

impl<'a> Message<'a> {
    /// Zeros before the body fill it up to `mtu`.
    fn frame(&self, to: Mac, mtu: usize) -> Vec<u8> {
        let [asked, asker] = [self.asked.1, self.asker].map(|address| Gid::from(address).0);
        let (kind, time) = ([self.is_question.into()], self.time.to_be_bytes());
        let body = [&kind[..], &self.asked.0.0, &asked, &asker, &time, SIGNATURE].concat();
        let (ether_type, fill) = (
            ETHER_TYPE.to_be_bytes(),
            vec![0; mtu.saturating_sub(body.len())],
        );
        [&to.0, &self.from.0, self.tags, &ether_type, &fill, &body].concat()
    }

    #[inline]
    fn parse(frame: &'a [u8]) -> Option<Message<'a>> {
        let (rest, time) = frame.strip_suffix(SIGNATURE)?.split_last_chunk()?;
        let (rest, asker) = rest.split_last_chunk()?;
        let (rest, asked) = rest.split_last_chunk()?;
        let (rest, &[kind, ref mac @ ..]) = rest.split_last_chunk::<7>()?;
        let ethernet = Frame::parse(rest, Start::Ethernet, ROCE_PORT).ethernet?;
        (ethernet.ether_type == ETHER_TYPE).then(|| Message {
            from: ethernet.source,
            tags: &rest[MACS_LEN..][..Vlan::LEN * ethernet.vlans.as_slice().len()],
            is_question: kind != 0,
            asked: (Mac(*mac), Gid(*asked).ip()),
            asker: Gid(*asker).ip(),
            time: u64::from_be_bytes(*time),
        })
    }
}

fn mac_at(frame: &[u8], offset: usize) -> Mac {
    let bytes = frame.get(offset..).and_then(<[u8]>::first_chunk);
    Mac(bytes.copied().unwrap_or_default())
}
