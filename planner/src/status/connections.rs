//! Whether an instance turns clients away for want of connections.

use howdah_crds::text::in_words;

use super::finding::Finding;
use crate::model::reason::Reason;
use crate::model::view::View;

pub fn exhausted(view: Option<&View>) -> Finding {
    let all = view.into_iter().flat_map(|view| view.instances.all());
    let full: Vec<_> =
        all.filter_map(|instance| Some((&instance.name, instance.answer?.exhausted_connections?))).collect();
    let Some((_, limit)) = full.first() else { return Finding::no(Reason::ConnectionsFree, "") };
    let message = format!(
        "All or nearly all of the {limit} connections for clients are taken on {}, so new ones are refused. Make the \
         applications' pools smaller, connect through spec.pooler, or raise spec.postgres.parameters.max_connections.",
        in_words(full.iter().map(|(name, _)| *name))
    );
    Finding::yes(Reason::TooManyClients, message)
}
