//! Capture files and text dumps, in and out.
