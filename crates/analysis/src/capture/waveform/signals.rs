//! The signals of a design, its buses, and the clocks that each may have.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use wellen::{Hierarchy, Item, Scope, ScopeType, SignalRef, Var};

use super::file::Step;
use crate::capture::bus::{
    self, Bus, Field, Fields, Handshake, KeepField, KeepKind, Level, Role, Signal, Source, Values,
    Word, shared_prefix,
};
use crate::capture::{Error, Options};

/// The nearest so many clocks of a bus are tried.
const MAX_CLOCKS: usize = 32;
/// A vector of up to so many valids or lasts has one for each element of an array of buses.
const MAX_PORTS: usize = 16;

/// What is read of a waveform.
#[derive(Debug)]
pub struct Design {
    pub signals: Vec<Signal>,
    /// Where the value of each signal is.
    taps: Vec<Tap>,
    pub buses: Vec<Bus>,
    /// For each bus, the likeliest first. Never empty.
    pub clocks: Vec<Vec<usize>>,
    /// What must be read from the file, with its width in bits.
    pub probes: Vec<(SignalRef, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tap {
    /// The same for all the names of one net.
    net: SignalRef,
    net_width: usize,
    bit: Option<usize>,
    /// The net's place among the probes, once it is one.
    probe: usize,
}

impl Design {
    pub fn of(hierarchy: &Hierarchy, options: &Options) -> Result<Design, Error> {
        let mut design = Design {
            signals: Vec::new(),
            taps: Vec::new(),
            buses: Vec::new(),
            clocks: Vec::new(),
            probes: Vec::new(),
        };
        design.add_signals(hierarchy);
        let mut buses = bus::find(&design.signals, &design, Source::Waveform, &options.buses)?;
        // A port has a name on each side, and the outer one comes first.
        let mut seen = FxHashSet::default();
        buses.retain(|bus| {
            seen.insert(Vec::from_iter(
                bus.columns().iter().map(|&it| design.taps[it]),
            ))
        });
        if buses.is_empty() {
            return Err(Error::new(
                "no packet bus was found in the waveform; name its signals, as in --bus data=SIGNAL,valid=SIGNAL,last=SIGNAL",
            ));
        }
        let stated = options
            .clock
            .as_ref()
            .map(|name| design.stated_clock(name))
            .transpose()?;
        let named = design.columns(bus::is_clock);
        for bus in &buses {
            let clocks =
                stated.map_or_else(|| design.clocks_near(bus, &named), |clock| vec![clock]);
            if clocks.is_empty() {
                let name = &bus.name;
                return Err(Error::new(format!(
                    "no clock was found for {name}; dump its clock too"
                )));
            }
            design.clocks.push(clocks);
        }
        buses
            .iter_mut()
            .for_each(|bus| design.allow_for_harness(bus));
        design.buses = buses;
        design.choose_probes();
        Ok(design)
    }

    /// A record, a structure or an array is a part of its members' names, and no module.
    fn add_signals(&mut self, hierarchy: &Hierarchy) {
        let is_module = |scope: &Scope| {
            let is_structure = matches!(scope.scope_type(), ScopeType::Struct | ScopeType::Union);
            !(is_structure
                || scope.is_record()
                || scope.is_array()
                || scope.name(hierarchy).starts_with('['))
        };
        let mut scopes = vec![(Vec::from_iter(hierarchy.items()), Signal::default())];
        while let Some((items, around)) = scopes.pop() {
            for item in items.iter().map(|item| item.deref(hierarchy)) {
                let own = item.name(hierarchy);
                let path = if own.starts_with('[') {
                    around.name.trim_end_matches('.')
                } else {
                    &around.name
                };
                let mut signal = Signal {
                    name: format!("{path}{own}"),
                    ..around.clone()
                };
                signal.scope_len = signal.scope_len.min(path.len());
                match item {
                    Item::Var(var) => self.add_signal(signal, var, hierarchy),
                    Item::Scope(scope) => {
                        signal.name += if own.is_empty() { "" } else { "." };
                        if is_module(scope) {
                            (signal.scope_len, signal.depth) =
                                (signal.name.len(), signal.depth + 1);
                        }
                        scopes.push((scope.items(hierarchy).collect(), signal));
                    }
                }
            }
        }
    }

    fn add_signal(&mut self, mut signal: Signal, var: &Var, hierarchy: &Hierarchy) {
        let Some(width) = var
            .length(hierarchy)
            .map(|bits| bits as usize)
            .filter(|&bits| bits > 0)
        else {
            return;
        };
        let tap = Tap {
            net: var.signal_ref(),
            net_width: width,
            bit: None,
            probe: 0,
        };
        // An element of an array may have its index where a vector has its range.
        if let Some(index) = var
            .index()
            .filter(|index| index.width() == 1 && (width > 1 || index.lsb() > 0))
        {
            signal.name += &format!("[{}]", index.lsb());
        }
        let is_flag = || {
            Role::of(signal.local_name()).is_some_and(|role| !role.fits(2) && role != Role::Data)
        };
        let ports = if (2..=MAX_PORTS).contains(&width) && is_flag() {
            width
        } else {
            0
        };
        for bit in (0..ports).map(Some).chain([None]) {
            let name = bit.map_or(signal.name.clone(), |bit| format!("{}[{bit}]", signal.name));
            let width = Some(bit.map_or(width, |_| 1));
            let is_data = Role::of(&name[signal.scope_len..]) == Some(Role::Data);
            let label = if is_data {
                name.clone()
            } else {
                name[signal.scope_len..].to_owned()
            };
            self.signals.push(Signal {
                name,
                label,
                width,
                ..signal
            });
            self.taps.push(Tap { bit, ..tap });
        }
    }

    /// Verilator's scope `TOP` has the ports that a C++ harness drives.
    fn allow_for_harness(&self, bus: &mut Bus) {
        let segment = &bus.segments[0];
        let name = self.signals[segment.data[0].column].local_name();
        let is_port = |it: &Signal| it.scope() == "TOP." && it.local_name() == name;
        if segment.gates.len() < 2 || bus.depth > 2 || !self.signals.iter().any(is_port) {
            return;
        }
        bus.handshakes.push(Handshake::ReadyWithClock);
        // On an output, the same picture is that of a core that answers to ready too late.
        if bus::is_input(name) {
            bus.handshakes.push(Handshake::DataWithClock);
        }
    }

    fn columns(&self, fits: impl Fn(&Signal) -> bool) -> Vec<usize> {
        (0..self.signals.len())
            .filter(|&column| fits(&self.signals[column]))
            .collect()
    }

    fn stated_clock(&self, name: &str) -> Result<usize, Error> {
        let column = bus::signal_named(&self.signals, name);
        let column = column.map_err(|error| Error::new(format!("--clock: {error}")))?;
        match self.signals[column].width {
            Some(1) => Ok(column),
            _ => Err(Error::new(format!(
                "--clock: `{name}` has more than one bit"
            ))),
        }
    }

    /// If no signal is named like a clock, any of one bit in the bus's module may be it.
    fn clocks_near(&self, bus: &Bus, named: &[usize]) -> Vec<usize> {
        let own = bus.columns();
        let data = &self.signals[own[0]];
        let mut clocks = named.to_vec();
        if clocks.is_empty() {
            clocks = self.columns(|it| it.width == Some(1) && data.scope().starts_with(it.scope()));
            clocks.retain(|&clock| {
                !own.iter()
                    .any(|&column| self.taps[column] == self.taps[clock])
            });
        }
        let side = ["tx", "rx"]
            .into_iter()
            .find(|side| data.local_name().to_ascii_lowercase().contains(side));
        clocks.sort_by_cached_key(|&column| {
            let clock = &self.signals[column];
            let is_of_side =
                side.is_some_and(|side| clock.local_name().to_ascii_lowercase().contains(side));
            let is_around = data.scope().starts_with(clock.scope());
            let nearness = shared_prefix(clock.scope(), data.scope());
            let kinship = shared_prefix(&clock.name, &data.name);
            (
                Reverse((is_around, nearness, is_of_side, kinship)),
                clock.name.len(),
            )
        });
        let mut seen = FxHashSet::default();
        clocks.retain(|&column| seen.insert(self.taps[column]));
        clocks.truncate(MAX_CLOCKS);
        clocks
    }

    fn choose_probes(&mut self) {
        let mut probes = FxHashMap::default();
        let columns = self.buses.iter().flat_map(Bus::columns);
        for column in columns.chain(self.clocks.iter().flatten().copied()) {
            let tap = &mut self.taps[column];
            tap.probe = *probes.entry(tap.net).or_insert_with(|| {
                self.probes.push((tap.net, tap.net_width));
                self.probes.len() - 1
            });
        }
    }

    /// A name of each probe.
    pub fn probed_names(&self) -> impl Iterator<Item = &str> {
        let columns = self.buses.iter().flat_map(Bus::columns);
        let columns = columns.chain(self.clocks.iter().flatten().copied());
        columns.map(|column| &*self.signals[column].name)
    }

    pub fn probe(&self, column: usize) -> usize {
        self.taps[column].probe
    }

    pub fn is_whole(&self, column: usize) -> bool {
        self.taps[column].bit.is_none()
    }

    /// A signal's level before a step and after it.
    #[inline]
    pub fn edge(&self, column: usize, step: &Step<'_>) -> [Level; 2] {
        [step.before, step.now].map(|probes| self.level(column, probes))
    }

    #[inline]
    fn level(&self, column: usize, probes: &[Word]) -> Level {
        let tap = self.taps[column];
        let (word, bit) = (&probes[tap.probe], tap.bit.unwrap_or(0));
        let index = word.bytes.len() - 1 - bit / 8;
        match word.bytes[index] >> (bit % 8) & 1 {
            1 => Level::High,
            _ if word.unknown.contains(&index) => Level::Unknown,
            _ => Level::Low,
        }
    }

    fn width(&self, column: usize) -> usize {
        self.signals[column].width.unwrap_or(0)
    }
}

impl Fields for Design {
    fn data(&self, column: usize, _is_whole: bool) -> Option<Field> {
        Some(Field {
            column,
            radix: 2,
            len: self.width(column) / 8,
        })
    }

    fn keep(&self, column: usize, kind: KeepKind, lanes: usize) -> Option<KeepField> {
        let fits = match kind {
            KeepKind::Count | KeepKind::Empty => {
                (lanes.ilog2() as usize..=16).contains(&self.width(column))
            }
            _ => self.width(column) == lanes,
        };
        fits.then_some(KeepField {
            column,
            radix: 2,
            kind,
        })
    }
}

/// The values of all probes just before a step.
#[derive(Debug)]
pub struct Snapshot<'a> {
    pub design: &'a Design,
    pub step: &'a Step<'a>,
}

impl Values for Snapshot<'_> {
    fn level_after(&self, column: usize) -> Option<Level> {
        Some(self.design.edge(column, self.step)[1])
    }

    fn level(&self, column: usize) -> Option<Level> {
        Some(self.design.level(column, self.step.before))
    }

    #[inline]
    fn word(&self, field: Field) -> Option<Word> {
        let probe = &self.step.before[self.design.probe(field.column)];
        let missing = field.len.checked_sub(probe.bytes.len())?;
        let mut word = Word::zero(field.len);
        word.bytes[missing..].copy_from_slice(&probe.bytes);
        word.unknown
            .extend(probe.unknown.iter().map(|index| index + missing));
        Some(word)
    }

    fn fault(&self, column: usize) -> String {
        let name = &self.design.signals[column].name;
        match self.step.before[self.design.probe(column)]
            .unknown
            .is_empty()
        {
            true => format!("{name} counts more bytes than the bus has"),
            false => format!("{name} is X or Z, so it is not known what the bus carried"),
        }
    }
}
