//! `softroce-responder` and `softroce demo`, run as a user runs them.

mod bench;
mod clients;
mod doctor;
mod files;
mod handshakes;
mod link;
mod manual;
mod marking;
mod probe;
mod scripts;
mod signals;
mod streams;
mod threads;
mod trust;
mod tunnels;
mod xdp;
