//! SentencePiece models of the BPE kind.

use prost::Message;

use super::Definition;
use crate::added::AddedToken;
use crate::bpe::{Alphabet, Fallback, Merges, byte_ids};
use crate::layout::Layout;
use crate::merge::NONE;
use crate::normalize::Normalize;
use crate::split::Split;
use crate::vocabulary::{METASPACE, Vocabulary, fallback_byte};
use crate::{Error, Result, limits};

#[allow(
    dead_code,
    clippy::all,
    reason = "generated from proto/sentencepiece.proto"
)]
pub(super) mod proto {
    include!("sentencepiece_generated.rs");
}

use proto::{Algorithm, Model, Normalizer, PieceKind, Training};

const WHAT: &str = "SentencePiece model";
/// The key of field 1 with a length: a model's piece, and that piece's text.
const FIRST_FIELD: u8 = 0x0A;

pub(super) fn is_match(bytes: &[u8]) -> bool {
    // The field's key is also a newline, so text that opens with blank lines needs telling apart.
    matches!(bytes, [FIRST_FIELD, piece @ ..b'{', FIRST_FIELD, text, ..] if text < piece)
}

/// A model's pieces with their fields skipped, which counts them without allocating.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<()>,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Definition> {
    let malformed = |error| Error::malformed(WHAT, error);
    let count = Outline::decode(bytes).map_err(malformed)?.pieces.len();
    limits::check("the number of tokens", count, limits::TOKENS)?;
    define(Model::decode(bytes).map_err(malformed)?)
}

pub(super) fn define(model: Model) -> Result<Definition> {
    let (Some(training), Some(normalizer)) = (&model.training, &model.normalizer) else {
        return Err(Error::malformed(
            WHAT,
            "the settings after its pieces are missing",
        ));
    };
    check_supported(training, normalizer, model.denormalizer.as_ref())?;

    let mut vocabulary = Vocabulary::with_capacity(model.pieces.len())?;
    let mut added = Vec::new();
    let mut bytes = byte_ids(|_| None);
    let mut unknown = None;
    for (id, piece) in (0..).zip(&model.pieces) {
        let text = piece.text();
        if text.is_empty() || piece.score().is_nan() {
            return Err(Error::malformed(
                WHAT,
                format!("piece {id} has no text or no score"),
            ));
        }
        let spaced = || text.replace(METASPACE, " ");
        match piece.kind() {
            PieceKind::Normal => vocabulary.add_piece(id, text.as_bytes(), spaced().as_bytes())?,
            kind @ (PieceKind::Unknown | PieceKind::Control) => {
                vocabulary.set_text(id, text.as_bytes(), true)?;
                added.push(AddedToken::special(id, text));
                unknown = unknown.or((kind == PieceKind::Unknown).then_some(id));
            }
            PieceKind::UserDefined => {
                vocabulary.set_text(id, spaced().as_bytes(), false)?;
                added.push(AddedToken {
                    id,
                    content: text.into(),
                    normalized: true,
                    ..Default::default()
                });
            }
            PieceKind::Byte => {
                let byte = fallback_byte(text)
                    .ok_or_else(|| Error::malformed(WHAT, format!("piece {id} names no byte")))?;
                vocabulary.set_text(id, &[byte], false)?;
                bytes[usize::from(byte)] = id;
            }
            PieceKind::Unused => {
                return Err(Error::unsupported(
                    "a SentencePiece model with unused pieces",
                ));
            }
        }
    }

    let fallback = match (training.byte_fallback(), unknown) {
        (true, _) if !bytes.contains(&NONE) => Fallback::Bytes(bytes),
        (false, Some(id)) => Fallback::Unknown { id, fuse: true },
        _ => {
            return Err(Error::malformed(
                WHAT,
                "its unknown piece or a byte piece is missing",
            ));
        }
    };
    let bpe = crate::model::Model::bpe(
        vocabulary,
        Alphabet::Characters(fallback),
        Merges::ByRank(ranks(&model)),
        false,
    );
    let control = |name: &str| {
        added
            .iter()
            .find(|token| token.special && token.content == name)
            .map(|token| token.id)
    };
    let steps = [
        (
            normalizer.remove_extra_whitespaces(),
            Normalize::CollapseSpaces,
        ),
        (normalizer.add_dummy_prefix(), Normalize::PrependMetaspace),
        (true, Normalize::EscapeSpaces),
        (
            normalizer.remove_extra_whitespaces(),
            Normalize::TrimMetaspaces,
        ),
    ];
    Ok(Definition {
        bos: control(training.bos_piece()),
        layout: Layout::after(control(training.bos_piece())),
        eos: control(training.eos_piece()),
        added,
        normalizer: steps
            .into_iter()
            .filter_map(|(wanted, step)| wanted.then_some(step))
            .collect(),
        splits: Vec::from_iter(
            bpe.merges_stop_at_metaspace()
                .then_some(Split::BeforeMetaspaceRun),
        ),
        model: bpe,
        strips_leading_space: normalizer.add_dummy_prefix(),
    })
}

fn check_supported(
    training: &Training,
    normalizer: &Normalizer,
    denormalizer: Option<&Normalizer>,
) -> Result<()> {
    let feature = if training.algorithm() != Algorithm::Bpe {
        format!(
            "the SentencePiece model type `{}` (only BPE is)",
            training.algorithm().as_str_name()
        )
    } else if !normalizer.character_map().is_empty() {
        format!(
            "the SentencePiece normalization rule `{}` (only `identity` is)",
            normalizer.name()
        )
    } else if denormalizer.is_some_and(|rules| !rules.character_map().is_empty()) {
        "a SentencePiece model with denormalization rules".into()
    } else if training.treat_whitespace_as_suffix() {
        "a SentencePiece model with `treat_whitespace_as_suffix`".into()
    } else if !normalizer.escape_whitespaces() {
        "a SentencePiece model without `escape_whitespaces`".into()
    } else {
        return Ok(());
    };
    Err(Error::unsupported(feature))
}

/// Ranks the pieces by falling score. Equal scores share a rank, so the leftmost pair wins.
fn ranks(model: &Model) -> Vec<u32> {
    let mut scores: Vec<f32> = model.pieces.iter().map(proto::Piece::score).collect();
    scores.sort_by(|left, right| right.total_cmp(left));
    let rank = |piece: &proto::Piece| scores.partition_point(|&score| score > piece.score()) as u32;
    model.pieces.iter().map(rank).collect()
}
