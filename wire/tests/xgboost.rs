//! The XGBoost codec, with frames as workers write them.

use muster_wire::DecodeError;
use muster_wire::xgboost::{
    Command, FRAME_BYTES_MAX, TASK_ID_BYTES_MAX, decode, next_worker_frame,
};

const NEWCOMER: &[u8] = br#"{"rank":0,"task_id":"a","world_size":-1}"#;

fn frames(hello: &[u8], command: &[u8]) -> Vec<u8> {
    [hello, command].map(|it| [&(it.len() as i32).to_le_bytes(), it].concat()).concat()
}

fn printed(escaped: &[u8]) -> Vec<u8> {
    let input = frames(NEWCOMER, &[br#"{"cmd":4,"msg":""#, escaped, br#""}"#].concat());
    match decode(&input).unwrap().unwrap().0.command {
        Command::Print { message } => message.bytes().collect(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn strings_need_not_be_valid_json() {
    assert_eq!(printed(r#"C:\users é \"q\"\nx"#.as_bytes()), "C:\\users é \"q\"\nx".as_bytes());
    assert_eq!(printed(br"\\\u \\"), br"\\u \");
    assert_eq!(printed(br"\u"), br"\u");
    assert_eq!(printed(br"\b\f\r\t\/\u001b"), b"\x08\x0c\r\t/\\u001b");
    assert_eq!(printed(b"\xff\x80"), b"\xff\x80");
}

#[test]
fn white_space_and_unknown_fields_are_passed_over() {
    let command = br#" { "new" : [1, {"cmd": "]"}], "port": 7, "rate": -1.5e+3, "on": true,
                         "error_port": 8, "cmd": 1 } "#;
    let input = frames(NEWCOMER, command);
    let (request, bytes) = decode(&input).unwrap().unwrap();
    assert_eq!((request.command, bytes), (Command::Start { port: 7, error_port: 8 }, input.len()));
}

#[test]
fn a_command_that_cannot_be_served_is_refused() {
    let deep = [&br#"{"cmd":2,"x":"#[..], &[b'['; 500_000]].concat();
    for command in [
        &b""[..],
        b"{}",
        b"[2]",
        br#"{"cmd":2"#,
        br#"{"cmd":2,}"#,
        br#"{"cmd":2}}"#,
        br#"{"cmd":"2"}"#,
        br#"{"cmd":2.0}"#,
        br#"{"cmd":99999999999999999999}"#,
        br#"{"cmd":4}"#,
        br#"{"cmd":4,"msg":"\"}"#,
        br#"{"cmd":4,"msg":"\"#,
        br#"{"cmd":1,"port":7}"#,
        br#"{"cmd":1,"error_port":8,"port":0}"#,
        br#"{"cmd":1,"error_port":65536,"port":7}"#,
        &deep,
    ] {
        let outcome = decode(&frames(NEWCOMER, command)).map(|_| ());
        assert!(matches!(outcome, Err(DecodeError::Malformed(_))), "{}", command.escape_ascii());
    }
    assert_eq!(decode(&frames(NEWCOMER, br#"{"cmd":5}"#)), Err(DecodeError::UnknownOpcode(5)));
    let ranked = br#"{"rank":0,"task_id":"a","world_size":3}"#;
    assert!(decode(&frames(ranked, br#"{"cmd":1,"error_port":8,"port":7}"#)).is_err());
}

#[test]
fn lengths_are_bounded() {
    let announce = |length: i32| decode(&length.to_le_bytes()).map(|it| it.is_some());
    assert_eq!(announce(FRAME_BYTES_MAX as i32), Ok(false));
    assert!(announce(FRAME_BYTES_MAX as i32 + 1).is_err());
    assert!(announce(-1).is_err());

    for (length, is_served) in [(TASK_ID_BYTES_MAX, true), (TASK_ID_BYTES_MAX + 1, false)] {
        let hello = format!(r#"{{"rank":0,"task_id":"{}"}}"#, "x".repeat(length));
        assert_eq!(decode(&frames(hello.as_bytes(), br#"{"cmd":2}"#)).is_ok(), is_served);
    }
}

#[test]
fn a_damaged_request_never_panics_or_claims_bytes_that_are_not_there() {
    let whole = frames(NEWCOMER, br#"{"cmd":3,"code":[{"a":"b"}],"msg":"\u\n"}"#);
    for (at, byte) in (0..whole.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
        let mut input = whole.clone();
        input[at] = byte;
        if let Ok(Some((_, bytes))) = decode(&input) {
            assert!(bytes <= input.len());
        }
    }
}

#[test]
fn a_host_is_written_as_a_worker_can_dial_it() {
    for (address, host) in [("[::ffff:127.0.0.2]:7", "127.0.0.2"), ("[::1]:7", "::1")] {
        let frame = next_worker_frame(1, address.parse().unwrap());
        assert_eq!(frame[4..], *format!(r#"{{"host":"{host}","port":7,"rank":1}}"#).as_bytes());
    }
}
