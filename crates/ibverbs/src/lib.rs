//! A replacement for libibverbs and librdmacm: a C boundary over softroce's device.
//!
//! Each function is exported under its own name (see `symbols`), and has the contract of its
//! manual page. That is also the safety contract of each one that takes a pointer, and so is an
//! `unsafe fn`. Pointers arrive as references and [`Ref`](object::Ref)s.
//!
//! Whatever can panic runs inside [`failure::call`], which turns a panic into `EIO`.
//!
//! Locks are taken in this order: the device's, an ID's, the registry, and those of other objects.
#![allow(unsafe_code)]
// The test build exports nothing.
#![cfg_attr(test, allow(dead_code, unused_imports))]

mod abi;
mod adapter;
mod cm;
mod failure;
mod interposed;
mod job;
mod lacking;
mod mappings;
mod object;
mod queue;
mod rsockets;
mod signals;
mod sysfs;
mod valgrind;
mod verbs;

#[cfg(not(test))]
include!(concat!(env!("OUT_DIR"), "/exports.rs"));
