//! RoPE's settings in a `config.json`.

use super::{MAX_POSITIONS, Rope, RopeScaling};
use crate::Error;
use crate::json::JsonObject;

pub(super) const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

/// The settings for the layers that see the whole context, under the old key or the new.
pub(super) fn settings(json: &JsonObject) -> Result<JsonObject, Error> {
    let (old, new) = (
        json.object("rope_scaling")?,
        json.object("rope_parameters")?,
    );
    Ok(if new.value("full_attention").is_some() {
        old.or(new.object("full_attention")?)
    } else if old.entries().next().is_some() {
        old
    } else {
        new
    })
}

/// `theta_key` is where `json` has the base if `settings` does not.
pub(super) fn rope(
    json: &JsonObject,
    settings: &JsonObject,
    theta_key: &str,
) -> Result<Rope, Error> {
    let longest = json.size("max_position_embeddings", MAX_POSITIONS)?;
    let original_positions = || {
        let stated = json.size(ORIGINAL_POSITIONS, MAX_POSITIONS)?;
        let found = stated
            .or(settings.size(ORIGINAL_POSITIONS, MAX_POSITIONS)?)
            .or(longest);
        found.ok_or_else(|| json.invalid(format!("`{ORIGINAL_POSITIONS}` is missing")))
    };
    let extension = || match longest.filter(|_| settings.value("factor").is_none()) {
        Some(longest) => Ok(longest as f64 / original_positions()? as f64),
        None => settings.require::<f64>("factor"),
    };
    let kind: Option<String> = settings.get("rope_type")?.or(settings.get("type")?);
    let scaling = match kind.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear {
            factor: settings.require("factor")?,
        },
        Some("proportional") => {
            let key = "partial_rotary_factor";
            RopeScaling::Proportional {
                share: settings.get(key)?.or(json.get(key)?).unwrap_or(1.0),
                factor: settings.get("factor")?.unwrap_or(1.0),
            }
        }
        Some("llama3") => RopeScaling::Llama3 {
            factor: settings.require("factor")?,
            low_freq_factor: settings.require("low_freq_factor")?,
            high_freq_factor: settings.require("high_freq_factor")?,
            original_positions: original_positions()?,
        },
        Some("yarn") if settings.value("short_factor").is_none() => {
            yarn(settings, extension()?, original_positions()?)?
        }
        // The first releases of Phi-3 had two other names for it.
        Some("longrope" | "su" | "yarn") => RopeScaling::LongRope {
            short_factors: settings.get("short_factor")?.unwrap_or_default(),
            long_factors: settings.get("long_factor")?.unwrap_or_default(),
            original_positions: original_positions()?,
            attention_factor: match settings.get("attention_factor")? {
                Some(stated) => stated,
                None => long_rope_attention_factor(extension()?, original_positions()?),
            },
        },
        Some(other) => {
            return Err(json.unsupported(format!(
                "RoPE scaling of the type `{other}`, only linear, llama3, yarn, longrope and proportional"
            )));
        }
    };
    let theta = settings.get("rope_theta")?.or(json.get(theta_key)?);
    Ok(Rope {
        theta: theta.unwrap_or(10_000.0),
        scaling,
    })
}

fn yarn(
    settings: &JsonObject,
    factor: f64,
    original_positions: usize,
) -> Result<RopeScaling, Error> {
    // A zero stands for the default.
    let number = |key| Ok::<_, Error>(settings.get::<f64>(key)?.filter(|&it| it != 0.0));
    let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    let implied = match number("mscale")?.zip(number("mscale_all_dim")?) {
        Some((mscale, all_dim)) => magnitude(mscale) / magnitude(all_dim),
        None => magnitude(1.0),
    };
    Ok(RopeScaling::Yarn {
        factor: factor as f32,
        beta_slow: number("beta_slow")?.unwrap_or(1.0) as f32,
        beta_fast: number("beta_fast")?.unwrap_or(32.0) as f32,
        truncate: settings.get("truncate")?.unwrap_or(true),
        original_positions,
        attention_factor: settings.get("attention_factor")?.unwrap_or(implied as f32),
    })
}

/// For a context that was extended `factor` times.
pub(super) fn long_rope_attention_factor(factor: f64, original_positions: usize) -> f32 {
    (1.0 + factor.max(1.0).log(original_positions as f64)).sqrt() as f32
}
