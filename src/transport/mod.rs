//! The engine. It opens no socket, reads no clock and starts no thread.
