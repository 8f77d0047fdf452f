//! What a reader has to tell besides packets, in bounded memory.

use super::Place;

const MAX_NOTES: usize = 20;
const MAX_COMMENTS: usize = 256;
const MAX_COMMENT_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Remarks {
    pub guesses: Vec<String>,
    pub comments: Vec<String>,
    pub dropped: u64,
    notes: Vec<String>,
    notes_left_out: u64,
}

impl Remarks {
    pub fn guess(&mut self, sentence: impl AsRef<str>) {
        let sentence = sentence.as_ref();
        if !self.guesses.iter().any(|known| known == sentence) {
            self.guesses.push(sentence.to_owned());
        }
    }

    pub fn note(&mut self, place: Place, text: impl std::fmt::Display) {
        if self.notes.len() < MAX_NOTES {
            self.notes.push(format!("{place}: {text}"));
        } else {
            self.notes_left_out += 1;
        }
    }

    pub fn comment(&mut self, place: Place, text: &[u8]) {
        let held: usize = self.comments.iter().map(String::len).sum();
        if self.comments.len() < MAX_COMMENTS && held < MAX_COMMENT_BYTES {
            self.comments
                .push(String::from_utf8_lossy(text).into_owned());
        } else {
            self.note(place, "a section comment was left out: there are too many");
        }
    }

    pub fn notes(&self) -> Vec<String> {
        let rest = (self.notes_left_out > 0)
            .then(|| format!("and {} more notes on the input", self.notes_left_out));
        self.notes.iter().cloned().chain(rest).collect()
    }
}
