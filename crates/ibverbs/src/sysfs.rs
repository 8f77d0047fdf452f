//! The files by which programs find a NIC, in the kernel's words. `interposed` puts them in their places.

use std::ffi::c_int;
use std::net::Ipv6Addr;

use softroce::launch::Launch;
use softroce::launch::job::Job;

use crate::adapter::Adapter;
use crate::job::{PORT_COUNTERS, hardware_counters};
use crate::verbs::Gids;
use crate::verbs::address::gid_of;
use crate::verbs::device::{guid, interface, is_up};

pub const DEVICE: &str = "/sys/class/infiniband/softroce0";
pub const VERBS_DEVICE: &str = "/sys/class/infiniband_verbs/uverbs0";
/// All that is under these is ours. So a host's real devices are hidden, as they are in the device list.
pub const ROOTS: [&str; 3] = [
    "/sys/class/infiniband",
    "/sys/class/infiniband_verbs",
    "/dev/infiniband",
];

#[derive(Clone, Copy, Debug)]
pub enum Node {
    Folder,
    CharacterDevice,
    File(Content),
}

/// It is worked out when the file is opened.
#[derive(Clone, Copy, Debug)]
pub enum Content {
    Fixed(&'static str),
    Guid,
    IfUp(&'static str, &'static str),
    Gid(usize),
    GidType(usize),
    GidInterface(usize),
    Counter(usize),
}

fn launch() -> Launch {
    let opened = Adapter::current().map(|adapter| adapter.launch.clone());
    opened.unwrap_or_else(|| Launch::from_environment().unwrap_or_default())
}

fn interface_name(launch: &Launch) -> &str {
    launch.interface.as_deref().unwrap_or("lo")
}

/// Every file and empty folder, by its whole path.
fn leaves() -> Vec<(String, Node)> {
    use Content::*;
    let mut all = Vec::new();
    let mut add = |folder: &str, files: &[(&str, Content)]| {
        let leaf = |(name, content): &(_, _)| (format!("{folder}/{name}"), Node::File(*content));
        all.extend(files.iter().map(leaf));
    };
    let device = [
        ("board_id", Fixed("softroce")),
        ("device/numa_node", Fixed("-1")),
        ("fw_ver", Fixed(env!("CARGO_PKG_VERSION"))),
        ("hca_type", Fixed("softroce")),
        ("hw_rev", Fixed("0x0")),
        ("node_desc", Fixed("softroce0")),
        ("node_guid", Guid),
        ("node_type", Fixed("1: CA")),
        ("sys_image_guid", Guid),
    ];
    add(DEVICE, &device);
    let port = format!("{DEVICE}/ports/1");
    let of_port = [
        ("cap_mask", Fixed("0x04010000")),
        ("lid", Fixed("0x0")),
        ("lid_mask_count", Fixed("0")),
        ("link_layer", Fixed("Ethernet")),
        ("phys_state", IfUp("5: LinkUp", "3: Disabled")),
        ("pkeys/0", Fixed("0xffff")),
        ("rate", Fixed("10 Gb/sec (1X QDR)")),
        ("sm_lid", Fixed("0x0")),
        ("sm_sl", Fixed("0")),
        ("state", IfUp("4: ACTIVE", "1: DOWN")),
        // How many milliseconds old a counter may be.
        ("hw_counters/lifespan", Fixed("0")),
    ];
    add(&port, &of_port);
    for index in 0..Gids::LEN {
        let entry = [
            (&*format!("gids/{index}"), Gid(index)),
            (&*format!("gid_attrs/types/{index}"), GidType(index)),
            (&*format!("gid_attrs/ndevs/{index}"), GidInterface(index)),
        ];
        add(&port, &entry);
    }
    let counters = (PORT_COUNTERS.map(|name| ("counters", name)).into_iter())
        .chain(hardware_counters().map(|name| ("hw_counters", name)));
    for (index, (folder, name)) in counters.enumerate() {
        add(&format!("{port}/{folder}"), &[(name, Counter(index))]);
    }
    add(ROOTS[1], &[("abi_version", Fixed("6"))]);
    let verbs_device = [("abi_version", Fixed("1")), ("ibdev", Fixed("softroce0"))];
    add(VERBS_DEVICE, &verbs_device);
    let network = format!("{DEVICE}/device/net/{}", interface_name(&launch()));
    all.push((network, Node::Folder));
    for name in ["rdma_cm", "uverbs0"] {
        all.push((format!("{}/{name}", ROOTS[2]), Node::CharacterDevice));
    }
    all
}

/// What follows `folder/` in the path.
pub fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(folder)?.strip_prefix('/')
}

pub fn is_ours(path: &str) -> bool {
    (ROOTS.iter()).any(|root| path == *root || below(root, path).is_some())
}

/// The path has no `.`, `..` or doubled slash.
pub fn find(path: &str) -> Option<Node> {
    (leaves().into_iter()).find_map(|(leaf, node)| match leaf == path {
        true => Some(node),
        false => below(path, &leaf).map(|_| Node::Folder),
    })
}

/// A folder's entries, in order.
pub fn list(folder: &str) -> Vec<(String, Node)> {
    let entry = |(leaf, node): (String, Node)| {
        let rest = below(folder, &leaf)?;
        let deeper = rest.split_once('/').map(|(name, _)| (name, Node::Folder));
        let (name, node) = deeper.unwrap_or((rest, node));
        Some((name.to_owned(), node))
    };
    let entries = leaves().into_iter().filter_map(entry);
    Vec::from_iter(std::collections::BTreeMap::from_iter(entries))
}

impl Content {
    /// As in the kernel, an unused GID is zero, and its attributes give `EINVAL`.
    pub fn read(self) -> Result<String, c_int> {
        let launch = launch();
        let gid = |index| {
            let addresses = match Adapter::current() {
                Some(adapter) => adapter.launched.device.device().addresses(),
                None => launch.addresses(),
            };
            let found = Gids::of(&addresses).entries().find(|(at, _)| *at == index);
            found
                .map(|(_, address)| gid_of(address).0)
                .ok_or(libc::EINVAL)
        };
        let line = match self {
            Content::Fixed(text) => text.to_owned(),
            Content::Guid => {
                let found = interface(launch.interface.as_deref()).map_err(|it| it.errno)?;
                in_groups(&guid(found.as_ref()).to_ne_bytes())
            }
            Content::IfUp(up, _) if is_up(&launch) => up.to_owned(),
            Content::IfUp(_, down) => down.to_owned(),
            Content::Gid(index) => in_groups(&gid(index).unwrap_or(Ipv6Addr::UNSPECIFIED.octets())),
            Content::GidType(index) => gid(index).map(|_| "RoCE v2".to_owned())?,
            Content::GidInterface(index) => {
                gid(index).map(|_| interface_name(&launch).to_owned())?
            }
            Content::Counter(index) => Job::counter(&launch.port_name(), index).to_string(),
        };
        Ok(line + "\n")
    }
}

fn in_groups(bytes: &[u8]) -> String {
    let groups = bytes.as_chunks().0.iter();
    Vec::from_iter(groups.map(|pair| format!("{:04x}", u16::from_be_bytes(*pair)))).join(":")
}
