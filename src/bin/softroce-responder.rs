fn main() -> std::process::ExitCode {
    softroce::unstable::softroce_responder()
}
