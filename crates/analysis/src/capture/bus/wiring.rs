//! Groups signals into buses by their names.

use rustc_hash::{FxHashMap, FxHashSet};

use super::MAX_LANES;
use super::choice::{BusChoice, Part, is_called, listed, signal_named};
use super::decode::{Bus, Field, Handshake, KeepField, KeepKind, Protocol, Segment};
use super::names::{Name, Role, Signal, is_number, shared_prefix};
use crate::capture::Error;

/// Where the signals come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Somebody chose each column, so a signal with an odd name still belongs to a bus.
    Table,
    /// It has every signal of a design, and most belong to no packet bus.
    Waveform,
}

/// How the values of a signal are read. `None` if it cannot have the role.
pub trait Fields {
    fn data(&self, column: usize, is_whole: bool) -> Option<Field>;
    fn keep(&self, column: usize, kind: KeepKind, lanes: usize) -> Option<KeepField>;
}

/// The signals of one segment. The parts of its data come from the most significant down.
type Wires = Vec<(Role, usize)>;

/// The buses that `choices` name, or else all that may carry packets.
pub fn find(
    signals: &[Signal],
    fields: &impl Fields,
    source: Source,
    choices: &[BusChoice],
) -> Result<Vec<Bus>, Error> {
    let mut scopes: FxHashMap<&str, Vec<Named<'_>>> = FxHashMap::default();
    for (column, signal) in signals.iter().enumerate() {
        let name = Name::parse(signal.local_name());
        if let Some(name) = name.filter(|name| signal.width.is_none_or(|bits| name.role.fits(bits)))
        {
            scopes.entry(signal.scope()).or_default().push(Named {
                column,
                signal,
                name,
            });
        }
    }
    let in_scopes = scopes
        .values()
        .map(|named| Scope::new(named, source).buses(signals, fields));
    let mut found: Vec<_> = in_scopes.flatten().collect();
    found.sort_by_key(|bus| (bus.depth, bus.segments[0].data[0].column));
    if choices.is_empty() {
        found.retain(|bus| source == Source::Table || bus.marks_packets());
        return Ok(found);
    }
    let mut chosen = Vec::new();
    for (index, choice) in choices.iter().enumerate() {
        for part in &choice.parts {
            let buses = choose(part, &found, signals, fields);
            let buses =
                buses.map_err(|error| Error::new(format!("--bus {}: {error}", choice.text)))?;
            let link = (choice.parts.len() > 1).then_some(index);
            for bus in buses {
                if !chosen.iter().any(|known: &Bus| known.name == bus.name) {
                    chosen.push(Bus { link, ..bus });
                }
            }
        }
    }
    Ok(chosen)
}

fn choose(
    part: &Part,
    found: &[Bus],
    signals: &[Signal],
    fields: &impl Fields,
) -> Result<Vec<Bus>, Error> {
    match part {
        Part::Named(wanted) => {
            let is_exact = found.iter().any(|bus| is_called(&bus.name, wanted));
            let fits = |bus: &&Bus| match is_exact {
                true => is_called(&bus.name, wanted),
                false => bus.name.to_ascii_lowercase().contains(wanted),
            };
            let buses: Vec<_> = found.iter().filter(fits).cloned().collect();
            let names = listed(found.iter().map(|bus| &*bus.name));
            match buses.is_empty() {
                true if found.is_empty() => Err(Error::new("no bus was found")),
                true => Err(Error::new(format!(
                    "no bus has `{wanted}` in its name; there are {names}"
                ))),
                false => Ok(buses),
            }
        }
        Part::Wired(named) => {
            let mut wires = Wires::new();
            for (role, name) in named {
                let column = signal_named(signals, name)?;
                if let Some(bits) = signals[column].width.filter(|&bits| !role.fits(bits)) {
                    return Err(Error::new(format!(
                        "`{name}` has {bits} bits, which does not fit its role"
                    )));
                }
                wires.push((*role, column));
            }
            let bus = build(&[wires], signals, fields);
            Ok(vec![bus.ok_or(Error::new(
                "the widths of these signals do not fit together",
            ))?])
        }
    }
}

struct Named<'a> {
    column: usize,
    signal: &'a Signal,
    name: Name,
}

/// The signals of one module that have a role.
struct Scope<'a> {
    named: &'a [Named<'a>],
    source: Source,
    by_stem: FxHashMap<(Role, &'a [String]), &'a Named<'a>>,
    /// Those whose stem is that of no data signal, by their loose stems.
    unowned: FxHashMap<(Role, Vec<&'a str>), Vec<&'a Named<'a>>>,
}

impl<'a> Scope<'a> {
    fn new(named: &'a [Named<'a>], source: Source) -> Self {
        let by_stem: FxHashMap<_, _> = named
            .iter()
            .rev()
            .map(|it| ((it.name.role, &*it.name.stem), it))
            .collect();
        let mut unowned = FxHashMap::<_, Vec<_>>::default();
        for it in named {
            if !by_stem.contains_key(&(Role::Data, &*it.name.stem)) {
                unowned
                    .entry((it.name.role, it.name.loose_stem()))
                    .or_default()
                    .push(it);
            }
        }
        Scope {
            named,
            source,
            by_stem,
            unowned,
        }
    }

    fn buses(&self, signals: &[Signal], fields: &impl Fields) -> Vec<Bus> {
        let is_lowest_part = |it: &&Named<'_>| {
            it.name.role == Role::Data
                && (it.signal.low_bit == 0 || self.source == Source::Waveform)
        };
        let mut buses = Vec::new();
        let data = || self.named.iter().filter(is_lowest_part);
        let further = data().flat_map(|data| self.further_segments(data));
        let further: FxHashSet<_> = further.map(|it| it.column).collect();
        for data in data().filter(|it| !further.contains(&it.column)) {
            let segments = [data].into_iter().chain(self.further_segments(data));
            let mut wires = Vec::from_iter(segments.map(|it| self.wires(it)));
            if wires.len() > 1 {
                // LBUS takes every enabled segment. Its ready only asks for a pause.
                wires
                    .iter_mut()
                    .for_each(|it| it.retain(|wire| wire.0 != Role::Ready));
            }
            let ready = self.companion(data, Role::Ready);
            let is_own =
                ready.is_none_or(|ready| ready.name.loose_stem() == data.name.loose_stem());
            if let Some(mut bus) = build(&wires, signals, fields) {
                bus.is_register = data.name.has_suffix;
                let segment = &bus.segments[0];
                if segment.gates.len() > 1 && (!is_own || segment.first.is_some()) {
                    bus.handshakes.push(Handshake::IgnoresReady);
                }
                buses.push(bus);
            }
        }
        buses
    }

    fn wires(&self, data: &'a Named<'a>) -> Wires {
        use Role::*;
        let mut wires: Wires = self
            .parts(data)
            .iter()
            .map(|it| (Data, it.column))
            .collect();
        let find = |role| self.companion(data, role);
        let is_byte = data.signal.width.is_none_or(|bits| bits == 8);
        let is_mii = |it: &&Named<'_>| {
            let keywords = [data.name.keyword, it.name.keyword];
            keywords
                .iter()
                .any(|word| word.starts_with("tx") || word.starts_with("rx"))
                || data
                    .signal
                    .local_name()
                    .to_ascii_lowercase()
                    .contains("mii")
        };
        let lanes = [Keep, Strobe, LastByte, Empty].into_iter().find_map(find);
        let control = find(Control)
            .filter(is_mii)
            .filter(|_| data.signal.width != Some(8));
        let (last, enable) = (find(Last), find(Enable).filter(is_mii));
        // Where `last` marks the packets, `first` is often not driven.
        let first =
            find(First).filter(|it| last.is_none() || !["first", "sof"].contains(&it.name.keyword));
        let valid = find(Valid);
        let others = match (control, enable) {
            (Some(_), _) if last.is_none() => vec![control, valid],
            (_, Some(_)) if last.is_none() && valid.is_none() && is_byte => {
                vec![enable, find(Error)]
            }
            _ => vec![lanes, first, last, valid.or(enable), find(Ready)],
        };
        wires.extend(
            others
                .into_iter()
                .flatten()
                .map(|it| (it.name.role, it.column)),
        );
        wires
    }

    /// The signal in that role with the same stem, or else one that no other bus owns.
    fn companion(&self, data: &Named<'_>, role: Role) -> Option<&'a Named<'a>> {
        let with_stem = |stem: &[String]| self.by_stem.get(&(role, stem)).copied();
        let opposite = (role == Role::Ready).then(|| with_stem(&data.name.opposite_stem()));
        let kinship = |it: &&Named<'_>| shared_prefix(&it.signal.name, &data.signal.name);
        let mut loose = data.name.loose_stem();
        // An array of one bus may have signals that are no arrays.
        loose.pop_if(|index| {
            *index == "0" && !self.unowned.contains_key(&(role, data.name.loose_stem()))
        });
        let alike = || {
            self.unowned
                .get(&(role, loose))?
                .iter()
                .copied()
                .max_by_key(kinship)
        };
        let nearest = || {
            use Role::*;
            // A FIFO's `empty` flag is no byte count. The packets show whether a ready is right.
            let is_open = role == Ready
                || (self.source == Source::Table
                    && matches!(role, Keep | Strobe | First | Last | Valid));
            let in_role = self
                .unowned
                .iter()
                .filter(|((other, _), _)| is_open && *other == role);
            let all = in_role.flat_map(|(_, named)| named.iter().copied());
            all.filter(|it| it.name.keyword != "ena")
                .max_by_key(|it| (kinship(it), it.column))
        };
        opposite
            .flatten()
            .or_else(|| with_stem(&data.name.stem))
            .or_else(alike)
            .or_else(nearest)
    }

    /// Vivado splits a bus that synthesis renamed into `tdata[31:0]` and `tdata_1[63:32]`.
    fn parts(&self, lowest: &'a Named<'a>) -> Vec<&'a Named<'a>> {
        let above = |part: &&'a Named<'a>| {
            let next_bit =
                part.signal.low_bit + part.signal.width.filter(|_| self.source == Source::Table)?;
            let data = || self.named.iter().filter(|it| it.name.role == Role::Data);
            let kinship =
                |a: &Named<'_>, b: &Named<'_>| shared_prefix(&a.signal.name, &b.signal.name);
            let next = data()
                .filter(|it| it.signal.low_bit == next_bit)
                .max_by_key(|it| kinship(it, lowest))?;
            // Another bus of the same width may have the better claim to it.
            let range = |it: &Named<'_>| (it.signal.low_bit, it.signal.width);
            let mut rivals = data().filter(|it| range(it) == range(lowest));
            rivals
                .all(|rival| kinship(rival, next) <= kinship(lowest, next))
                .then_some(next)
        };
        let mut parts: Vec<_> = std::iter::successors(Some(lowest), above).collect();
        parts.reverse();
        parts
    }

    /// The data signals of LBUS's segments 1, 2 and so on, if this is that of segment 0.
    fn further_segments(&self, data: &Named<'_>) -> Vec<&'a Named<'a>> {
        let mut stem = data.name.stem.clone();
        let valid = self.by_stem.get(&(Role::Valid, &*stem));
        let is_lbus = valid.is_some_and(|it| it.name.keyword == "ena");
        let Some(at) = stem
            .iter()
            .rposition(|word| is_number(word))
            .filter(|&at| is_lbus && stem[at] == "0")
        else {
            return Vec::new();
        };
        let segment = |index: usize| {
            stem[at] = index.to_string();
            self.named
                .iter()
                .find(|it| it.name.role == Role::Data && it.name.stem == stem)
        };
        (1..).map_while(segment).collect()
    }
}

fn build(wires: &[Wires], signals: &[Signal], fields: &impl Fields) -> Option<Bus> {
    let segments = wires.iter().map(|wires| segment(wires, fields));
    let segments: Vec<_> = segments.collect::<Option<_>>()?;
    let has = |role| wires[0].iter().any(|wire| wire.0 == role);
    let protocol = match segments[0].lanes() {
        _ if segments.len() > 1 => Protocol::Lbus,
        lanes if has(Role::Control) => lanes.is_multiple_of(4).then_some(Protocol::Xgmii)?,
        1 if has(Role::Enable) && !has(Role::Last) => Protocol::Gmii,
        _ => Protocol::Stream,
    };
    let labels = Vec::from_iter(wires[0].iter().map(|wire| &*signals[wire.1].label));
    let data = &signals[segments[0].data.last()?.column];
    let bus = Bus::unnamed(protocol, Segment::default(), labels.join(", "));
    Some(Bus {
        name: data.name.clone(),
        depth: data.depth,
        segments,
        ..bus
    })
}

fn segment(wires: &Wires, fields: &impl Fields) -> Option<Segment> {
    let in_role = |role| {
        wires
            .iter()
            .filter(move |wire| wire.0 == role)
            .map(|wire| wire.1)
    };
    let is_whole = in_role(Role::Data).count() == 1;
    let data = in_role(Role::Data).map(|column| fields.data(column, is_whole));
    let gates = [Role::Valid, Role::Enable, Role::Ready]
        .into_iter()
        .flat_map(in_role);
    let mut segment = Segment {
        data: data.collect::<Option<_>>()?,
        keep: None,
        first: in_role(Role::First).next(),
        last: in_role(Role::Last).next(),
        error: in_role(Role::Error).next(),
        gates: gates.collect(),
    };
    let lanes = Some(segment.lanes()).filter(|lanes| (1..=MAX_LANES).contains(lanes))?;
    for &(role, column) in wires {
        let kind = match role {
            Role::Keep | Role::Strobe => KeepKind::Mask,
            Role::LastByte => KeepKind::LastByte,
            Role::Empty => KeepKind::Empty,
            Role::Control => KeepKind::Control,
            _ => continue,
        };
        // A bus of one lane needs no tkeep, and often leaves it undriven.
        if lanes > 1 || kind == KeepKind::LastByte {
            segment.keep = Some(fields.keep(column, kind, lanes)?);
        }
    }
    Some(segment)
}
