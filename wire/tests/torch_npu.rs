use muster_wire::torch_npu::{DIRECT, Decoder, Header, Kind, Layout};
use muster_wire::{DecodeError, Limits, Measure};

/// The last item overruns the message, which only a decoder that walked the list would report.
#[test]
fn a_list_that_is_too_long_is_refused_unread() {
    let limits = Limits { request_keys_max: 2, ..Limits::default() };
    let items: &[&[u8]] = &[b"", b"", b""];
    let keys = DecodeError::TooLarge { measure: Measure::RequestKeys, announced: 3, limit: 2 };
    let values = DecodeError::Malformed("a request has the wrong number of keys or values");
    for layout in [Layout::Tagged, Layout::Untagged] {
        let header = Header { layout, kind: Kind::Wait, tag: DIRECT };
        for (mut message, last_item_from_end, error) in
            [(header.encode(items, &[]), 16, keys), (header.encode(&[b"k"], items), 8, values)]
        {
            let last_item = message.len() - last_item_from_end;
            message[last_item] = 0xff;
            for known in [None, Some(layout)] {
                assert_eq!(Decoder::with_layout(known).decode(&message, &limits), Err(error));
            }
        }
    }
}
