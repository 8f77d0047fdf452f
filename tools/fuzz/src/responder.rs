//! The whole responder with its reports: adoption, CM, its own IP stack, faults, streams and root causes.

use std::time::Duration;

use softroce::sim::End;

const DECLARED: &str = "--qp qpn=0x11,peer-qpn=0x22,psn=0,mtu=256 --qp qpn=0x12,peer-qpn=0x22,psn=0,type=uc \
    --qp qpn=0x13,type=ud --mr va=0,len=1K,rkey=1 --mr va=0,len=1K,rkey=2,access=r";
const READ_ONLY_KEY: u32 = 2;

/// After a byte that picks the set-up come frames, each behind a pause and a length of two bytes.
pub fn run(data: &[u8]) {
    let Some((choice, mut data)) = data.split_first() else {
        return;
    };
    let setups = [
        "",
        DECLARED,
        "--ip 198.18.0.1 --ip fd18::1",
        "--suite --pattern counter --profile connectx",
    ];
    let setup = setups[usize::from(choice % 4)];
    let has_address = setup.contains("--ip") && choice & 4 != 0;
    let stream = match choice >> 3 & 7 {
        1 => "--stream messages",
        2 => "--stream frames,metadata=16",
        3 => "--stream frames,size=600,metadata=16,slots=3,va=0",
        4 if has_address => "--handshake feroce",
        5 if has_address => "--handshake holoscan,size=600",
        6 if has_address => "--handshake coyote",
        _ => "",
    };
    let options = Vec::from_iter(
        format!("--max-memory 4M --deliver-buffer 64K {setup} {stream}")
            .split_whitespace()
            .map(str::to_owned),
    );
    // At the BTH, every packet gets a right ICRC.
    let start = if choice & 4 == 0 { "bth" } else { "ethernet" };
    let (mut responder, mut now) = (
        softroce::cli::simulator_with_frames(&options, start).unwrap(),
        Duration::ZERO,
    );
    while let Some(([pause, high, low], rest)) = data.split_first_chunk() {
        let frame;
        (frame, data) = rest.split_at(rest.len().min(u16::from_be_bytes([*high, *low]).into()));
        now += Duration::from_nanos(1 << (pause % 36));
        responder.receive(now, frame);
        (0..8).map_while(|_| responder.transmit(now)).for_each(drop);
    }
    let _ = responder.finish(now);
    if setup == DECLARED {
        let mut held = [1; 1024];
        responder.read_memory(READ_ONLY_KEY, 0, &mut held).unwrap();
        assert_eq!(held, [0; 1024]);
    }
}
