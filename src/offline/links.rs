//! An input as one capture or, in a waveform or a table, as one capture for each link.

use std::net::IpAddr;
use std::sync::Arc;

use crate::capture::{self, Buses, Reader};
use crate::diagnose::{Finding, FindingKey, Options, Packets, Report};
use crate::inspection::Analysis;
use crate::replay::{self, Counts, Replayed, Sink};
use crate::report::findings::{Input, Link};

/// The analysis of each link.
#[derive(Debug)]
pub struct Links {
    /// Never empty.
    pub analyses: Vec<Analysis>,
    buses: Option<Arc<Buses>>,
}

impl Links {
    pub fn analyse(reader: &mut Reader<'_>, options: &Options) -> Result<Links, capture::Error> {
        let buses = reader.buses();
        let analyse = |link| {
            buses.iter().for_each(|buses| reader.read_link(buses, link));
            Analysis::of(reader, options.clone())
        };
        let links = 0..buses.as_ref().map_or(1, |buses| buses.links());
        let analyses = links.map(analyse).collect::<Result<_, _>>()?;
        Ok(Links { analyses, buses })
    }

    /// Reads a link again. The packets of buses were kept, and any other input is opened anew.
    pub fn reader<'r, E>(
        &self,
        link: usize,
        open: impl FnOnce() -> Result<Reader<'r>, E>,
    ) -> Result<Reader<'r>, E> {
        match &self.buses {
            Some(buses) => Ok(Reader::of_link(buses, link)),
            None => open(),
        }
    }

    /// Replays each link, and adds what it finds to the link's analysis.
    pub fn replay<'r, E>(
        &mut self,
        mut open: impl FnMut() -> Result<Reader<'r>, E>,
        only: Option<IpAddr>,
        sink: &mut dyn Sink,
    ) -> Result<Result<Vec<(usize, Replayed)>, replay::Error>, E> {
        let (mut replays, mut refusal) = (Vec::new(), None);
        for link in 0..self.analyses.len() {
            let (mut reader, analysis) = (self.reader(link, &mut open)?, &mut self.analyses[link]);
            match replay::replay(analysis, &mut reader, only, sink) {
                Ok(replayed) => {
                    replayed.add_to(analysis);
                    replays.push((link, replayed));
                }
                // The host that we act as need not be on every link.
                Err(replay::Error::Usage(why)) => {
                    analysis.report.unchecked.push(format!("the replay: {why}"));
                    refusal = refusal.or(Some(replay::Error::Usage(why)));
                }
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(refusal
            .filter(|_| replays.is_empty())
            .map_or(Ok(replays), Err))
    }

    /// The report on all links. Each finding, and `input`, learn where the frames are.
    pub fn report(&mut self, input: &mut Input) -> Result<Report, capture::Error> {
        let Some(buses) = &self.buses else {
            return Ok(self.analyses[0].report.clone());
        };
        let link = |(link, analysis): (usize, &Analysis)| Link {
            signals: buses.signals(link),
            first_frame: buses.first_frame(link),
            packets: analysis.report.packets,
        };
        input.links = self.analyses.iter().enumerate().map(link).collect();
        if buses.is_waveform() || input.has_several_buses() {
            let findings = self.analyses.iter().flat_map(|it| &it.report.findings);
            input.origins = buses.origins(findings.flat_map(Finding::frames).collect())?;
        }
        let mut all = Report::default();
        for (index, analysis) in (0..).zip(&mut self.analyses) {
            for finding in &mut analysis.report.findings {
                let remarks = finding.frames().into_iter().filter_map(|frame| {
                    let origin = input.origins.get(&frame)?;
                    Some(match origin.time {
                        Some(time) => {
                            format!("frame {frame} begins at {time} on {}", origin.signal)
                        }
                        None => format!("frame {frame} is on {}", origin.signal),
                    })
                });
                finding.remarks.extend(remarks);
            }
            add(&mut all, &analysis.report, index);
        }
        let reports = self.analyses.iter().map(|it| &it.report);
        let merged =
            |of: fn(&Report) -> &Vec<String>| merged(reports.clone().map(of), &input.links);
        all.learned = merged(|it| &it.learned);
        all.unchecked = merged(|it| &it.unchecked);
        all.other_traffic = merged(|it| &it.other_traffic);
        (all.findings).sort_by_key(|f| (std::cmp::Reverse(f.severity), f.first.frame));
        Ok(all)
    }
}

/// Each sentence once, with the links that it is true of, unless that is all of them.
fn merged<'a>(lists: impl Iterator<Item = &'a Vec<String>>, links: &[Link]) -> Vec<String> {
    let mut sentences: Vec<(&String, Vec<String>)> = Vec::new();
    for (list, link) in lists.zip(links) {
        let earlier = sentences.len();
        for sentence in list {
            match sentences[..earlier].iter_mut().find(|it| it.0 == sentence) {
                Some((_, names)) => names.push(link.name()),
                None => sentences.push((sentence, vec![link.name()])),
            }
        }
    }
    let named = |(sentence, names): (&String, Vec<String>)| match names.len() == links.len() {
        true => sentence.clone(),
        false => format!("{sentence} (on {})", names.join(", ")),
    };
    sentences.into_iter().map(named).collect()
}

fn add(all: &mut Report, report: &Report, index: u64) {
    // Each analyser counts its keys from zero.
    let own = |key: FindingKey| FindingKey(key.0 ^ (index << 32));
    all.findings
        .extend(report.findings.iter().map(|finding| Finding {
            key: own(finding.key),
            behind: finding.behind.map(own),
            ..finding.clone()
        }));
    let (a, b) = (all.packets, report.packets);
    all.packets = Packets {
        frames: a.frames + b.frames,
        judged: a.judged + b.judged,
        other: a.other + b.other,
        unchecked: a.unchecked + b.unchecked,
        roce: a.roce + b.roce,
        readable: a.readable + b.readable,
        icrc_good: a.icrc_good + b.icrc_good,
        icrc_bad: a.icrc_bad + b.icrc_bad,
        icrc_unchecked: a.icrc_unchecked + b.icrc_unchecked,
    };
}

/// Of all links together.
pub fn total(replays: &[(usize, Replayed)]) -> Counts {
    let sum = |count: fn(&Counts) -> u64| replays.iter().map(|(_, it)| count(&it.counts)).sum();
    Counts {
        requests: sum(|it| it.requests),
        executed: sum(|it| it.executed),
        duplicate: sum(|it| it.duplicate),
        dropped: sum(|it| it.dropped),
        naked: sum(|it| it.naked),
        answers_sent: sum(|it| it.answers_sent),
        answers_recorded: sum(|it| it.answers_recorded),
        answers_compared: sum(|it| it.answers_compared),
        verdicts_compared: sum(|it| it.verdicts_compared),
        differences: sum(|it| it.differences),
    }
}
