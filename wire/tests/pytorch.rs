//! The PyTorch codec against captured bytes, and against itself at every split.

use muster_wire::pytorch::{Decoder, Encoder, ReplyDecoder, ReplyShape, Request};
use muster_wire::{DecodeError, Limits, Measure};

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

/// Writes a decoded request out again, so that a field read wrongly shows as different bytes.
fn encode(request: Request<'_>) -> Vec<u8> {
    let mut encoder = Encoder::default();
    match request {
        Request::Validate => encoder.validate(),
        Request::Set { key, value } => encoder.set(key, value),
        Request::CompareSet { key, expected, desired } => {
            encoder.compare_set(key, expected, desired)
        }
        Request::Get { key } => encoder.get(key),
        Request::Add { key, delta } => encoder.add(key, delta),
        Request::Check { keys } => encoder.check(&Vec::from_iter(keys)),
        Request::Wait { keys } => encoder.wait(&Vec::from_iter(keys)),
        Request::NumKeys => encoder.num_keys(),
        Request::DeleteKey { key } => encoder.delete_key(key),
        Request::Append { key, value } => encoder.append(key, value),
        Request::MultiGet { keys } => encoder.multi_get(&Vec::from_iter(keys)),
        Request::MultiSet { pairs } => {
            encoder.multi_set(&Vec::from_iter(pairs.step_by(2).zip(pairs.skip(1).step_by(2))))
        }
        Request::CancelWait => encoder.cancel_wait(),
        Request::Ping { nonce } => encoder.ping(nonce),
        Request::QueuePush { key, value } => encoder.queue_push(key, value),
        Request::QueuePop { key } => encoder.queue_pop(key),
        Request::QueueLen { key } => encoder.queue_len(key),
        Request::ListKeys => encoder.list_keys(),
        Request::Barrier { key, world_size } => encoder.barrier(key, world_size),
    }
    .take()
}

/// One request of each kind, in the order of their opcodes.
fn every_request() -> [Vec<u8>; 19] {
    let mut encoder = Encoder::default();
    [
        encoder.validate().take(),
        encoder.set("key", b"\0\xff").take(),
        encoder.compare_set("key", "", "desired").take(),
        encoder.get("").take(),
        encoder.add("counter", i64::MIN).take(),
        encoder.check(&[""; 0]).take(),
        encoder.wait(&["a", "", "ccc"]).take(),
        encoder.num_keys().take(),
        encoder.delete_key("key").take(),
        encoder.append("key", "").take(),
        encoder.multi_get(&["a", "bb"]).take(),
        encoder.multi_set(&[("a", "1"), ("bb", ""), ("", "333")]).take(),
        encoder.cancel_wait().take(),
        encoder.ping([1, 2, 3, 4]).take(),
        encoder.queue_push("queue", "item").take(),
        encoder.queue_pop("queue").take(),
        encoder.queue_len("queue").take(),
        encoder.list_keys().take(),
        encoder.barrier("gate", 16_384).take(),
    ]
}

/// PyTorch 2.16 with `world_size=2`, then `set("a", "1")` and `get("a")`.
const CAPTURED: &str = "
    00 cef7853c
    0d 84300000
    04 0500000000000000 696e69742f 0100000000000000
    01 0200000000000000 2f61 0100000000000000 31
    06 0100000000000000 0200000000000000 2f61
    03 0200000000000000 2f61";

#[test]
fn the_encoder_writes_what_pytorch_wrote() {
    let mut encoder = Encoder::with_key_prefix("/");
    encoder.validate().ping([0x84, 0x30, 0, 0]).startup_add().set("a", "1").wait(&["a"]).get("a");
    assert_eq!(encoder.bytes(), hex(CAPTURED));
}

#[test]
fn the_decoder_reads_what_pytorch_wrote() {
    let captured = hex(CAPTURED);
    let (mut input, mut decoder, mut requests) = (&captured[..], Decoder::default(), Vec::new());
    while let Some((request, used)) = decoder.decode(input, &Limits::default()).unwrap() {
        requests.push(request);
        input = &input[used..];
        decoder.next_request();
    }
    let [
        Request::Validate,
        Request::Ping { nonce: [0x84, 0x30, 0, 0] },
        Request::Add { key: b"init/", delta: 1 },
        Request::Set { key: b"/a", value: b"1" },
        Request::Wait { keys },
        Request::Get { key: b"/a" },
    ] = requests[..]
    else {
        panic!("decoded {requests:?}");
    };
    assert_eq!(Vec::from_iter(keys), [b"/a"]);
    assert!(input.is_empty());
}

#[test]
fn every_request_survives_every_split() {
    let limits = Limits::default();
    for (opcode, bytes) in every_request().iter().enumerate() {
        assert_eq!(usize::from(bytes[0]), opcode);
        let followed = [bytes, &b"\xffnext"[..]].concat();
        let mut bytewise = Decoder::default();
        for split in 0..bytes.len() {
            let mut once = Decoder::default();
            assert_eq!(bytewise.decode(&bytes[..split], &limits), Ok(None));
            assert_eq!(once.decode(&bytes[..split], &limits), Ok(None));
            let (request, used) = once.decode(&followed, &limits).unwrap().unwrap();
            assert_eq!((&encode(request), used), (bytes, bytes.len()));
        }
        let (request, _) = bytewise.decode(bytes, &limits).unwrap().unwrap();
        assert_eq!(&encode(request), bytes);
    }
}

#[test]
fn a_limit_admits_its_own_size_and_refuses_one_more_before_the_body() {
    let limits =
        Limits { key_bytes_max: 2, value_bytes_max: 4, request_keys_max: 3, request_bytes_max: 52 };
    let decode = |bytes: &[u8]| Decoder::default().decode(bytes, &limits).map(|it| it.is_some());
    let refusal =
        |measure, announced, limit| Err(DecodeError::TooLarge { measure, announced, limit });
    let mut encoder = Encoder::default();

    assert_eq!(decode(&encoder.set("kk", "vvvv").take()), Ok(true));
    assert_eq!(decode(&encoder.set("kkk", "").take()[..9]), refusal(Measure::KeyBytes, 3, 2));
    assert_eq!(decode(&encoder.set("", "vvvvv").take()[..17]), refusal(Measure::ValueBytes, 5, 4));

    assert_eq!(decode(&encoder.wait(&["k"; 3]).take()), Ok(true));
    assert_eq!(decode(&encoder.wait(&["k"; 4]).take()[..9]), refusal(Measure::RequestKeys, 4, 3));
    assert_eq!(decode(&encoder.wait(&["k", "kkk"]).take()), refusal(Measure::KeyBytes, 3, 2));

    assert_eq!(decode(&encoder.multi_set(&[("kk", "vvvv"), ("k", "vvvv")]).take()), Ok(true));
    let one_more = encoder.multi_set(&[("kk", "vvvv"); 2]).take();
    assert_eq!(decode(&one_more[..49]), refusal(Measure::RequestBytes, 53, 52));

    assert_eq!(decode(&hex("03 ffffffffffffffff")), refusal(Measure::KeyBytes, u64::MAX, 2));
}

#[test]
fn junk_is_not_a_request() {
    let refusal = |bytes: &[u8]| Decoder::default().decode(bytes, &Limits::default()).err();
    assert_eq!(refusal(&[19]), Some(DecodeError::UnknownOpcode(19)));
    assert_eq!(refusal(b"GET / HTTP/1.1"), Some(DecodeError::UnknownOpcode(b'G'.into())));
    assert!(matches!(refusal(&hex("00 cef7853d")), Some(DecodeError::Malformed(_))));
}

#[test]
fn every_reply_survives_every_split() {
    let replies: &[(ReplyShape, &str, i64, &[&str])] = &[
        (ReplyShape::Nothing, "", 0, &[]),
        (ReplyShape::Echo, "84300000", 0x3084, &[]),
        (ReplyShape::Number, "feffffffffffffff", -2, &[]),
        (ReplyShape::Blobs(0), "", 0, &[]),
        (ReplyShape::Blobs(1), "0100000000000000 31", 0, &["1"]),
        (ReplyShape::Blobs(2), "0000000000000000 0200000000000000 6162", 0, &["", "ab"]),
        (ReplyShape::Readiness, "00", 0, &[]),
        (ReplyShape::Readiness, "01", 1, &[]),
        (ReplyShape::Release, "00", 0, &[]),
        (ReplyShape::Cancellation, "01", 1, &[]),
        (ReplyShape::Cancellation, "00 01", 0, &[]),
        (ReplyShape::QueueItem, "0000000000000000", 0, &[]),
        (ReplyShape::QueueItem, "0300000000000000 0100000000000000 61", 3, &["a"]),
        (ReplyShape::KeyList, "0000000000000000", 0, &[]),
        (
            ReplyShape::KeyList,
            "0200000000000000 0100000000000000 61 0000000000000000",
            2,
            &["a", ""],
        ),
    ];
    for &(shape, text, number, blobs) in replies {
        let bytes = hex(text);
        let mut decoder = ReplyDecoder::new(shape);
        for split in 0..bytes.len() {
            assert_eq!(decoder.decode(&bytes[..split]), Ok(None), "{shape:?} cut at {split}");
        }
        let followed = [&bytes, &b"\xffnext"[..]].concat();
        for decoded in [decoder.decode(&bytes), ReplyDecoder::new(shape).decode(&followed)] {
            let (reply, used) = decoded.unwrap().unwrap();
            assert_eq!((reply.number, used), (number, bytes.len()), "{shape:?}");
            assert!(reply.blobs.eq(blobs.iter().map(|blob| blob.as_bytes())), "{shape:?}");
        }
    }
}

#[test]
fn junk_is_not_a_reply() {
    for (shape, text) in [
        (ReplyShape::Readiness, "02"),
        (ReplyShape::Release, "01"),
        (ReplyShape::Cancellation, "00 00"),
        (ReplyShape::QueueItem, "ffffffffffffffff"),
        (ReplyShape::KeyList, "ffffffffffffffff"),
        (ReplyShape::Blobs(1), "ffffffffffffffff"),
    ] {
        let refusal = ReplyDecoder::new(shape).decode(&hex(text)).err();
        assert!(matches!(refusal, Some(DecodeError::Malformed(_))), "{shape:?} took {text}");
    }
}

#[test]
fn a_huge_announced_reply_is_merely_incomplete() {
    for (shape, text) in [
        (ReplyShape::Blobs(2), "f7ffffffffffffff 00"),
        (ReplyShape::KeyList, "ffffffffffffff7f 0000000000000000"),
    ] {
        assert_eq!(ReplyDecoder::new(shape).decode(&hex(text)), Ok(None));
    }
}
