//! Memory windows and invalidation.

use super::*;

/// A window of `far`'s on bytes 100 to 107 of its region.
fn bound(far: &End, kind: WindowKind) -> (Window, Remote) {
    let window = far.domain.create_window(kind).unwrap();
    let (bind, place) = window.bind(&far.region, 100, 8, Access::REMOTE_WRITE);
    assert_eq!(far.run(bind).kind(), WorkKind::Bind);
    (window, place)
}

#[track_caller]
fn is_shut_out(near: &End, far: &End, place: Remote, rule: &str) {
    let refused = near.finish(SendRequest::write_inline(b"x", place));
    failed(refused, Status::RemoteAccess, "nak.remote-access");
    dropped(&far.device, rule);
}

#[test]
fn a_window_opens_its_bytes_and_no_more() {
    for kind in [WindowKind::Type1, WindowKind::Type2] {
        let (near, far) = End::connected(Transport::Rc);
        let (_window, place) = bound(&far, kind);
        near.run(SendRequest::write_inline(b"a window", place));
        assert_eq!(far.bytes(100, 8), b"a window");
        is_shut_out(&near, &far, place.offset(8), "va.out-of-range");
    }
}

#[test]
fn a_zero_based_window_counts_from_its_start() {
    let (near, far) = End::connected(Transport::Rc);
    let window = far.domain.create_window(WindowKind::Type2).unwrap();
    let (bind, place) = window.bind_zero_based(&far.region, 100, 8, Access::REMOTE_WRITE);
    far.run(bind);
    near.run(SendRequest::write_inline(b"z", Remote::new(2, place.key())));
    assert_eq!(far.bytes(102, 1), b"z");
}

#[test]
fn binding_again_retires_the_old_key() {
    let (near, far) = End::connected(Transport::Rc);
    let (window, old) = bound(&far, WindowKind::Type1);
    let (bind, new) = window.bind(&far.region, 100, 8, Access::REMOTE_WRITE);
    far.run(bind);
    near.run(SendRequest::write_inline(b"x", new));
    is_shut_out(&near, &far, old, "rkey.unknown");
}

#[test]
fn a_send_can_invalidate_a_window() {
    let (near, far) = End::connected(Transport::Rc);
    let (_window, place) = bound(&far, WindowKind::Type2);
    far.expect_message();
    near.run(SendRequest::send_inline(b"done").invalidating(place.key()));
    assert_eq!(far.arrival().invalidated(), Some(place.key()));
    is_shut_out(&near, &far, place, "rkey.unknown");
}

#[test]
fn its_owner_can_invalidate_a_window() {
    let (near, far) = End::connected(Transport::Rc);
    let (_window, place) = bound(&far, WindowKind::Type2);
    far.run(SendRequest::invalidate(place.key()));
    is_shut_out(&near, &far, place, "rkey.unknown");
}

#[test]
fn a_region_must_allow_binding() {
    let (near, _far) = End::connected(Transport::Rc);
    let region = near.domain.register(8, Access::LOCAL_WRITE).unwrap();
    let window = near.domain.create_window(WindowKind::Type2).unwrap();
    let (bind, _) = window.bind(&region, 0, 8, Access::REMOTE_WRITE);
    failed(near.finish(bind), Status::WindowBind, "window.bind");
}
