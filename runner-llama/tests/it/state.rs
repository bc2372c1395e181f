//! Saved states of a model that keeps its cache to itself. `tests/` has those with a real cache.

use std::ops::ControlFlow;

use ptero_runner_llama::{Chat, Generation, Model};

use crate::support::sandbox::Sandbox;
use crate::support::toy::Toy;

fn saved() -> (Sandbox, Model, Chat) {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut model = Model::open(sandbox.path().join("toy.pte")).unwrap();
    let (mut chat, generation) = (Chat::new(Some("Be brief.")), Generation::default());
    (chat.send(&mut model, "Hi 😀", &generation, |_| {
        ControlFlow::Continue(())
    }))
    .unwrap();
    chat.save(&mut model, &generation, sandbox.path().join("state"))
        .unwrap();
    (sandbox, model, chat)
}

#[test]
fn a_state_holds_the_conversation_for_any_model() {
    let (sandbox, mut model, chat) = saved();
    let path = sandbox.path().join("state");
    assert_eq!(
        Chat::restore(&mut model, &path).unwrap().messages(),
        chat.messages()
    );
    assert_eq!(sandbox.files(), ["state", "toy.pte"]);

    let other = Sandbox::with_toy(Toy {
        endless: true,
        ..Toy::default()
    });
    let mut other = Model::open(other.path().join("toy.pte")).unwrap();
    let restored = Chat::restore(&mut other, &path).unwrap();
    assert_eq!(restored.messages(), chat.messages());
    assert!(
        chat.save(&mut model, &Generation::default(), sandbox.path())
            .is_err()
    );
}

#[test]
fn every_cut_and_every_changed_byte_is_refused() {
    let (sandbox, mut model, _) = saved();
    let path = sandbox.path().join("state");
    let whole = std::fs::read(&path).unwrap();
    let mut refusal = |bytes: &[u8]| {
        sandbox.write("state", bytes);
        Chat::restore(&mut model, &path).unwrap_err().to_string()
    };
    for at in 0..whole.len() {
        refusal(&whole[..at]);
        let mut changed = whole.clone();
        changed[at] ^= 2;
        assert_eq!(
            refusal(&changed).contains("update ptero"),
            (8..12).contains(&at)
        );
    }
    assert!(refusal(&[&whole[..], &[0]].concat()).contains("damaged"));
}
