use std::fs;
use std::os::unix::net::UnixListener;

use super::*;
use crate::wire::Start;

#[test]
fn only_a_socket_that_nobody_listens_on_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cable");
    let refusal = || Cable::listen(&path, Start::Ethernet).unwrap_err();

    fs::write(&path, "my design").unwrap();
    assert!(refusal().contains("not a socket"));
    assert_eq!(fs::read(&path).unwrap(), b"my design");

    fs::remove_file(&path).unwrap();
    drop(UnixListener::bind(&path).unwrap());
    let cable = Cable::listen(&path, Start::Ethernet).unwrap();
    assert!(refusal().contains("another program listens"));

    drop(cable);
    assert!(!path.exists());
    let long = folder.path().join("x".repeat(120));
    assert!(
        Cable::listen(&long, Start::Ip)
            .unwrap_err()
            .contains("107 bytes")
    );
}

#[test]
fn a_command_of_another_version_is_told_so() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cable");
    let mut cable = Cable::listen(&path, Start::Ethernet).unwrap();
    let command = socket(SocketFlags::empty()).unwrap();
    net::connect(&command, &address(&path).unwrap()).unwrap();
    let hello = ToBench::Hello {
        version: VERSION + 1,
        name: "later".into(),
        addresses: Vec::new(),
    };
    write(&command, &hello);
    assert!(!cable.wait_for_command(Duration::ZERO));
    let response = read(&command, Duration::ZERO).unwrap();
    assert!(matches!(response, Some(ToCommand::Refused(why)) if why.contains("another version")));
}
