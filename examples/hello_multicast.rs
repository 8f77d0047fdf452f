//! Hello world over UD multicast: one datagram to whoever has joined a group.
//!
//! ```text
//! hello_multicast                       both ends, in memory
//! hello_multicast LINK receive GROUP    from this program or `mckey -m GROUP -b ADDRESS -C 1 -s`
//! hello_multicast LINK send GROUP       to this program or `mckey -m GROUP -b ADDRESS -C 1`
//! ```
//!
//! LINK is an interface, which takes CAP_NET_RAW, or an address of this host, which takes nothing.

use std::net::IpAddr;
use std::time::Duration;

use softroce::verbs::{
    Access, Attributes, CompletionQueue, Destination, Device, Error, GRH_LEN, QpOptions, QueuePair,
    ReceiveRequest, Region, SendRequest, Transport,
};

/// A UD queue pair with one receive posted.
struct Station {
    qp: QueuePair,
    cq: CompletionQueue,
    inbox: Region,
}

impl Station {
    fn new(device: &Device) -> Result<Station, Error> {
        let (domain, cq) = (device.create_domain(), device.create_cq(2)?);
        let qp = domain.create_qp(&QpOptions::new(Transport::Ud, &cq))?;
        // The default Q_Key is the one that RDMA-CM gives its groups.
        qp.activate(&Attributes::new())?;
        let longest = device.mtu().bytes() as usize;
        let inbox = domain.register(GRH_LEN + longest, Access::LOCAL_WRITE)?;
        qp.post_receive(&[ReceiveRequest::new(&inbox)])?;
        Ok(Station { qp, cq, inbox })
    }

    fn send(&self, group: IpAddr) -> Result<(), Error> {
        let hello = SendRequest::send_inline(b"hello, everyone").to(Destination::group(group));
        self.qp.post_send(&[hello])?;
        self.cq
            .wait(Duration::from_secs(10))?
            .into_result()
            .map(drop)
    }

    fn receive(&self, patience: Duration) -> Result<String, Error> {
        let arrival = self.cq.wait(patience)?.into_result()?;
        let message = self.inbox.to_vec(GRH_LEN, arrival.byte_len() - GRH_LEN)?;
        let sender = arrival.sender().expect("a datagram has a sender").peer();
        Ok(format!("{sender} says: {}", message.escape_ascii()))
    }
}

fn both_ends() -> Result<String, Error> {
    let group = IpAddr::from([239, 1, 2, 3]);
    let (near, far) = Device::pair()?;
    let (speaker, member) = (Station::new(&near)?, Station::new(&far)?);
    member.qp.join(group)?;
    speaker.send(group)?;
    member.receive(Duration::from_secs(10))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const USAGE: &str = "usage: hello_multicast [INTERFACE|OWN_ADDRESS send|receive GROUP]";
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if arguments.is_empty() {
        println!("{}", both_ends()?);
        return Ok(());
    }
    let [link, role, group] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let group = group
        .parse()
        .ok()
        .filter(IpAddr::is_multicast)
        .ok_or("GROUP is a multicast address, such as 239.1.2.3")?;
    let station = Station::new(&match link.parse() {
        Ok(address) => Device::open_udp(&[address])?,
        Err(_) => Device::open(link)?,
    })?;
    match role.as_str() {
        "send" => station.send(group)?,
        "receive" => {
            station.qp.join(group)?;
            println!("joined {group}");
            println!("{}", station.receive(Duration::MAX)?);
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

#[test]
fn the_member_hears_the_speaker() {
    assert_eq!(both_ends().unwrap(), "198.18.0.1 says: hello, everyone");
}
