//! Budgets of tiles, and the order of what the encoder is given.

use ptero_picture::{Filter, Idefics3, Picture, PixelFormat, Processor, Size};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn smolvlm() -> Processor {
    Processor::Idefics3(Idefics3::new(512, 2048, 64))
}

#[test]
fn a_budget_gives_the_plan_of_a_shorter_edge() {
    let photo = Size::new(4032, 3024);
    let tiles = [0, 1, 4, 5, 9, 10, 12, 13, 99].map(|it| smolvlm().plan(photo, Some(it)).tiles());
    assert_eq!(tiles, [1, 1, 1, 5, 5, 10, 10, 13, 13]);
    let shorter = Processor::Idefics3(Idefics3::new(512, 1024, 64));
    assert_eq!(smolvlm().plan(photo, Some(9)), shorter.plan(photo, None));
}

#[test]
fn a_plan_keeps_to_its_budget_and_is_the_plan_for_its_own_tiles() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let processor = smolvlm();
    for _ in 0..500 {
        let [width, height] = [0, 1].map(|_| random.random_range(1..20_000));
        let size = Size::new(width, height);
        let budget = random.random_range(1..20);
        let plan = processor.plan(size, Some(budget));
        assert!(plan.tiles() <= budget);
        assert_eq!(processor.plan(size, Some(plan.tiles())), plan);
        let places = processor.text(&plan).matches(processor.marker()).count();
        assert_eq!(places, plan.tiles() * 64);
    }
}

#[test]
fn patches_go_row_by_row_and_leave_out_the_rim() {
    let levels: Vec<u8> = (0..25).collect();
    let picture = Picture::from_pixels(5, 5, PixelFormat::Grey, &levels).unwrap();
    let tile = picture.resized(picture.size(), Filter::Lanczos).unwrap();
    let processor = Processor::Idefics3(Idefics3 {
        rescale: 1.0,
        mean: [0.0, 1.0, 0.0],
        std: [1.0, 1.0, 0.5],
        ..Idefics3::new(8, 8, 1)
    });
    let order = [0, 1, 5, 6, 2, 3, 7, 8, 10, 11, 15, 16, 12, 13, 17, 18_u8];
    let expected = order.map(f32::from).map(|it| [it, it - 1.0, 2.0 * it]);
    assert_eq!(processor.patches(&tile, 2), expected.as_flattened());
    assert_eq!(processor.planes(&tile)[24..27], [24.0, -1.0, 0.0]);
}

#[test]
fn settings_that_no_model_has_are_refused_by_name() {
    assert!(smolvlm().check().is_ok());
    let no_spread = Idefics3 {
        std: [0.0; 3],
        ..Idefics3::new(512, 2048, 64)
    };
    let cases = [
        (Idefics3::new(0, 2048, 64), "max_image_size"),
        (Idefics3::new(u32::MAX, 2048, 64), "max_image_size"),
        (Idefics3::new(512, 0, 64), "`size`"),
        (Idefics3::new(512, 2048, 0), "image_seq_len"),
        (no_spread, "image_std"),
    ];
    for (settings, name) in cases {
        let message = Processor::Idefics3(settings)
            .check()
            .unwrap_err()
            .to_string();
        assert!(message.contains(name), "{message}");
    }
}
