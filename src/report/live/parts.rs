//! The files FILE.PID of a job's further processes.
//!
//! Each names its process at its start. That tells it from a recording that the user has called FILE.1.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

const JSON_START: &str = r#"{"event":"process","time":"#;
const PCAPNG_START: &[u8] = b"\n\r\r\n";
/// Where the text of a section header's first option is.
const COMMENT_OFFSET: usize = 28;

/// For the section header of a recording.
pub(super) fn comment(process: u32) -> String {
    format!("Process {process} of a job under softroce run.")
}

/// For JSON Lines.
pub(super) fn first_line(time: Duration, process: u32) -> String {
    let (seconds, micros) = (time.as_secs(), time.subsec_micros());
    format!("{JSON_START}{seconds}.{micros:06}{}", json_end(process))
}

fn json_end(process: u32) -> String {
    format!(",\"pid\":{process}}}\n")
}

/// Those that earlier jobs have left beside this file, whose path is absolute.
pub fn beside(file: &Path) -> Vec<PathBuf> {
    let folder = file.parent().and_then(|folder| fs::read_dir(folder).ok());
    let entries = folder.into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let paths = files.map(|entry| entry.path());
    (paths.filter(|path| is_part(path, file) == Some(true))).collect()
}

fn is_part(path: &Path, file: &Path) -> Option<bool> {
    let process: u32 = path.extension()?.to_str()?.parse().ok()?;
    if path != file.with_added_extension(process.to_string()) {
        return Some(false);
    }
    let mut head = Vec::new();
    File::open(path)
        .ok()?
        .take(128)
        .read_to_end(&mut head)
        .ok()?;
    if head.starts_with(PCAPNG_START) {
        return Some(
            head.get(COMMENT_OFFSET..)?
                .starts_with(comment(process).as_bytes()),
        );
    }
    let line = head.split_inclusive(|byte| *byte == b'\n').next()?;
    Some(line.starts_with(JSON_START.as_bytes()) && line.ends_with(json_end(process).as_bytes()))
}
