package dev.ptero.sample

import dev.ptero.Progress
import dev.ptero.PteroException
import dev.ptero.Step

fun describe(progress: Progress): String =
    when (progress.step) {
        Step.WAIT, Step.CATALOG -> "Reading the catalog…"
        Step.DOWNLOAD -> "Downloading ${progress.file}: ${100 * progress.bytes / progress.totalBytes}%"
        Step.VERIFY -> "Checking ${progress.file}…"
        Step.SELFTEST -> "Testing it on this phone…"
        Step.LOAD, Step.CLEAN_UP -> "Loading…"
    }

/** ptero's messages name the cause and the fix, so they are shown as they are. */
inline fun showingFailure(
    show: (String) -> Unit,
    work: () -> Unit,
) = try {
    work()
} catch (failure: PteroException) {
    show(failure.message.orEmpty())
}
