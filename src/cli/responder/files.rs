//! The responder's files: checked before it starts, and emptied only once it has.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::arguments::Arguments;
use crate::cli::exit::Failure;
use crate::cli::output::{self, Output, duplicate};
use crate::connect::spec::Declared;
use crate::report::live::{Outputs, Sink, Terminal};
use crate::responder::{Consumer, Delivery};

const STANDARD_OUTPUT: &str = "-";
/// In the directory of `--deliver`.
const INDEX: &str = "index.jsonl";

#[derive(Debug)]
enum Destination {
    StandardOutput,
    File(Output),
}

impl Destination {
    fn begin(self) -> Result<(PathBuf, File), Failure> {
        Ok(match self {
            Destination::File(output) => (output.path().to_owned(), output.begin()?),
            Destination::StandardOutput => (STANDARD_OUTPUT.into(), duplicate(io::stdout())?),
        })
    }
}

#[derive(Debug)]
pub struct Files {
    json: Option<Destination>,
    pcap: Option<Destination>,
    frames: Option<Destination>,
    frame_directory: Option<PathBuf>,
    is_raw: bool,
    delivery: Option<Delivery>,
    dumps: Vec<Output>,
    dump_directory: Option<PathBuf>,
}

impl Files {
    /// Takes the declared numbers out of the arguments, since they name files too.
    pub fn open(arguments: &mut Arguments) -> Result<(Files, Declared), Failure> {
        let mut guard = output::Outputs::default();
        for input in (arguments.declared.config().into_iter()).chain(arguments.load.as_deref()) {
            guard.spare(input)?;
        }
        let declared = std::mem::take(&mut arguments.declared).load()?;
        if let Some(directory) = &arguments.dump {
            guard.dump_directory(directory)?;
        }
        let dumps = guard.regions(&declared)?;
        let frame_directory = frame_directory(arguments)?;
        let index = frame_directory.as_ref().map(|path| path.join(INDEX));
        let has_consumer = arguments.deliver.is_some();
        arguments.delivery = has_consumer.then(|| Delivery::new(arguments.deliver_buffer, true));
        let mut open = |option, path: &Option<PathBuf>| match path.as_deref() {
            Some(path) if path == Path::new(STANDARD_OUTPUT) => {
                Ok(Some(Destination::StandardOutput))
            }
            path => guard.open(option, path).map(|it| it.map(Destination::File)),
        };
        let files = Files {
            json: open("--json", &arguments.json)?,
            pcap: open("--pcap", &arguments.pcap)?,
            frames: open("--deliver", &index.or(arguments.deliver.clone()))?,
            frame_directory,
            is_raw: arguments.raw,
            delivery: arguments.delivery.clone(),
            dumps,
            dump_directory: arguments.dump.clone(),
        };
        // The other outputs exist by now, under whatever name they were given.
        if let Some(directory) = &files.frame_directory
            && let Some(taken) = first_frame_in(directory)?
        {
            let (directory, taken) = (directory.display(), taken.display());
            let why = "is the name of a frame, and also that of another output; name another";
            return Err(format!("--deliver {directory}: {taken} {why}").into());
        }
        if let [one, other, ..] = files.users_of_standard_output()[..] {
            let why = format!("{one} and {other} cannot both have standard output; name a file");
            return Err(why.into());
        }
        Ok((files, declared))
    }

    /// The options that name it.
    pub fn users_of_standard_output(&self) -> Vec<&'static str> {
        let all = [
            ("--json", &self.json),
            ("--pcap", &self.pcap),
            ("--deliver", &self.frames),
        ];
        let users = all
            .into_iter()
            .filter(|it| matches!(it.1, Some(Destination::StandardOutput)));
        users.map(|(option, _)| option).collect()
    }

    /// Whether files are opened by name after the start.
    pub fn has_dumps(&self) -> bool {
        self.dump_directory.is_some() || self.frame_directory.is_some() || !self.dumps.is_empty()
    }

    /// The last step of a start, so that one that fails has not emptied an earlier run's files.
    pub fn begin(
        self,
        terminal: Terminal,
        mut sink: impl FnMut(&Path, File) -> io::Result<Sink>,
    ) -> Result<Outputs, Failure> {
        let mut begin = |destination: Destination| -> Result<_, Failure> {
            let (path, file) = destination.begin()?;
            Ok((sink(&path, file)?, path))
        };
        let mut outputs = Outputs::new(terminal);
        if let Some((sink, path)) = self.json.map(&mut begin).transpose()? {
            outputs.write_json_to(&path, sink)?;
        }
        if let Some((sink, path)) = self.pcap.map(&mut begin).transpose()? {
            outputs.record_to(&path, sink)?;
        }
        if let Some((destination, delivery)) = self.frames.zip(self.delivery) {
            let (path, file) = destination.begin()?;
            let name = format!(
                "--deliver {}",
                self.frame_directory.as_ref().unwrap_or(&path).display()
            );
            let consumer = match self.frame_directory {
                Some(path) => Consumer::Directory { path, index: file },
                None if self.is_raw => Consumer::Raw(file),
                None => Consumer::Records(file),
            };
            delivery.start(consumer, name)?;
        }
        self.dumps.into_iter().for_each(Output::keep);
        (self.dump_directory.into_iter()).for_each(|directory| outputs.dump_to(directory));
        Ok(outputs)
    }
}

/// Makes the directory that `--deliver` names, if it names one. Earlier frames are never replaced.
fn frame_directory(arguments: &Arguments) -> Result<Option<PathBuf>, Failure> {
    let is_directory = |path: &&PathBuf| {
        let has_slash = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        has_slash || path.is_dir() && *path != Path::new(STANDARD_OUTPUT)
    };
    let Some(path) = arguments.deliver.as_ref().filter(is_directory) else {
        return Ok(None);
    };
    let failure = |why: String| format!("--deliver {}: {why}", path.display());
    if arguments.raw {
        return Err(
            failure("--raw is for a file or a pipe; a directory's frames are raw".into()).into(),
        );
    }
    let taken = fs::create_dir_all(path).and_then(|()| first_frame_in(path));
    match taken.map_err(|error| failure(error.to_string()))?.is_some() {
        true => {
            Err(failure("it has frames of an earlier run; name another, or empty it".into()).into())
        }
        false => Ok(Some(path.clone())),
    }
}

/// A file in it that has a frame's name.
fn first_frame_in(directory: &Path) -> io::Result<Option<PathBuf>> {
    let is_frame = |name: &str| {
        name.strip_suffix(".bin")
            .is_some_and(|it| it.parse::<u64>().is_ok())
    };
    let mut entries = fs::read_dir(directory)?.flatten();
    let frame = entries.find(|entry| is_frame(&entry.file_name().to_string_lossy()));
    Ok(frame.map(|entry| entry.path()))
}
