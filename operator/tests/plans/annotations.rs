use howdah_operator::kind::Kind::ConfigMap;
use howdah_operator::plan::accept::accept;
use howdah_operator::plan::plan;
use serde_json::json;

use crate::world::World;

#[test]
fn a_request_that_cannot_act_is_removed_with_an_event_that_says_why() {
    let cases = [
        ("switchover", "shop-2@1", None),
        ("switchover", "shop-2-0@1", None),
        ("switchover", "shop-2", Some("The present epoch is 1")),
        ("switchover", "shop-2@0", Some("shop-1 leads in epoch 1")),
        ("switchover", "shop-9@1", Some("the instances are shop-1, shop-2 and shop-3")),
        ("promote-accept-data-loss", "shop-2@2", Some("that epoch has not begun")),
        ("refused", "what the primary said", Some("what the primary said")),
    ];
    for (name, value, expected) in cases {
        let (mut world, name) = (World::healthy(3), format!("howdah.dev/{name}"));
        world.edit(ConfigMap, "shop-leadership", json!({"metadata": {"annotations": {&name: value}}}));
        let steps = plan(&world.snapshot, accept(&world.snapshot, &world.environment).view.as_ref()).chains.concat();
        let notes: Vec<String> = steps.into_iter().map(|step| step.event.unwrap().note).collect();
        assert_eq!(notes.len(), expected.iter().len(), "{value}: {notes:?}");
        assert!(notes.iter().zip(expected).all(|(note, words)| note.contains(words)), "{notes:?}");
        world.settle();
        let left = &world.get(ConfigMap, "shop-leadership")["metadata"]["annotations"][&name];
        assert_eq!(left.is_null(), expected.is_some(), "{value}");
    }
}
