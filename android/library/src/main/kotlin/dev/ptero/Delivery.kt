package dev.ptero

import java.io.File

/** Loads a file with the options that concern its backend, as `Embedder::load` and `Module::load` do. */
public fun interface Loader<T : AutoCloseable> {
    public fun load(
        file: File,
        options: LoadOptions,
    ): T
}

/** A model that a [RemoteModel] has loaded. Closing this closes [value]. */
public class Delivered<T : AutoCloseable> internal constructor(
    public val value: T,
    /** Why the twin runs, and not a file for the NPU. Null if the NPU's file loaded. */
    public val npuFailure: PteroException?,
    /** Why this is the model of an earlier catalog, if it is. */
    public val updateFailure: PteroException?,
) : AutoCloseable by value

/** One call of a [RemoteModel], which holds the folder's lock. */
internal class Delivery<T : AutoCloseable>(
    private val folder: ModelFolder,
    private val fetcher: Fetcher,
    private val chip: Chip?,
    private val options: LoadOptions,
    private val listener: ProgressListener,
    private val load: (File, LoadOptions, npuFailure: PteroException?) -> T,
) {
    /** The model of the server's catalog, or else the one that passed last. */
    fun run(checkForUpdate: Boolean): Delivered<T> {
        val installed = installedCatalog()
        if (installed != null && !checkForUpdate) {
            unlessFailing { fromCatalog(installed, mayDownload = false) }?.let { return it }
        }
        try {
            return install(Catalog(fetcher.catalog(once = installed != null), chip, options), installed)
        } catch (failure: PteroException) {
            if (installed == null || failure is InvalidOptionException) throw failure
            val earlier = unlessFailing { fromCatalog(installed, mayDownload = false) } ?: throw failure
            Warnings.report("the model that is on the phone already is used: ${failure.message}")
            return Delivered(earlier.value, earlier.npuFailure, failure)
        }
    }

    /** One that this release cannot read counts as none. */
    private fun installedCatalog(): Catalog? = folder.installed?.let { unlessFailing { Catalog(it, chip, options) } }

    private fun install(
        latest: Catalog,
        installed: Catalog?,
    ): Delivered<T> {
        // An update that was given up would take this one's room. If the installed catalog cannot be read, any file may be its.
        val isKnown = installed != null || folder.installed == null
        if (isKnown) storing { folder.keepOnly(latest.files + installed?.files.orEmpty()) }
        val delivered = fromCatalog(latest, mayDownload = true)
        try {
            if (latest.text != installed?.text) storing { folder.installed = latest.text }
            listener.report(Step.CLEAN_UP)
            storing { removeUnused(latest, isOnNpu = delivered.npuFailure == null) }
            return delivered
        } catch (failure: Throwable) {
            delivered.close()
            throw failure
        }
    }

    private fun removeUnused(
        catalog: Catalog,
        isOnNpu: Boolean,
    ) {
        folder.keepOnly(catalog.files)
        // A file that has failed is of no use, but its verdict stays.
        val failed = catalog.npu?.takeIf { !isOnNpu && folder.verdict(it, catalog.runtime).failure != null }
        failed?.let { delete(folder.whole(it)) }
    }

    private fun fromCatalog(
        catalog: Catalog,
        mayDownload: Boolean,
    ): Delivered<T> {
        val npuFailure =
            try {
                val file = catalog.npu ?: throw UnsupportedDeviceException(catalog.whyNoNpu.orEmpty())
                return Delivered(fromFile(file, catalog, mayDownload, null), null, null)
            } catch (failure: PteroException) {
                // The twin would meet these too.
                val isGeneral = failure is DownloadException || failure is StorageException || failure is InvalidOptionException
                if (isGeneral || catalog.twin == null) throw failure
                failure
            }
        try {
            val twin = fromFile(checkNotNull(catalog.twin), catalog, mayDownload, npuFailure)
            Warnings.report("the twin runs on the CPU: ${npuFailure.message}")
            return Delivered(twin, npuFailure, null)
        } catch (failure: PteroException) {
            throw failure.apply { addSuppressed(npuFailure) }
        }
    }

    private fun fromFile(
        file: CatalogFile,
        catalog: Catalog,
        mayDownload: Boolean,
        npuFailure: PteroException?,
    ): T =
        storing {
            val verdict = folder.verdict(file, catalog.runtime)
            verdict.failure?.let { throw UnsupportedDeviceException("${file.name} $it") }
            val path = folder.whole(file)
            val isPresent = path.length() == file.bytes
            if (isPresent) {
                try {
                    return@storing testAndLoad(file, verdict, npuFailure)
                } catch (failure: ModelFileException) {
                    if (fetcher.matches(file, path)) throw failure
                }
            }
            if (!mayDownload) throw ModelFileException("${file.name} is not on the phone, or is damaged")
            delete(path)
            fetcher.download(file)
            testAndLoad(file, verdict, npuFailure)
        }

    private fun testAndLoad(
        file: CatalogFile,
        verdict: Verdict,
        npuFailure: PteroException?,
    ): T {
        val path = folder.whole(file)
        val ownOptions = if (file.isTwin) options.without("performance", "qnn_sdk") else options.without("threads")

        // Only Qualcomm's library can take the app down with it.
        fun <R> watched(work: () -> R): R = if (file.isTwin) work() else verdict.watching(work)

        if (!verdict.hasPassed) {
            listener.report(Step.SELFTEST, file)
            if (Native.call("has_probe", "path" to path.path) == true) {
                val result = watched { Model.selftest(path, ownOptions.without("draft", "speculate")) }
                if (!result.ok) reject(file, verdict, result)
            } else {
                Warnings.report("${file.name} has no probe, so its answers on this phone cannot be checked")
            }
            verdict.pass()
        }
        listener.report(Step.LOAD, file)
        return watched { load(path, ownOptions, npuFailure) }
    }

    private fun reject(
        file: CatalogFile,
        verdict: Verdict,
        result: Selftest,
    ): Nothing {
        // Damage on this phone's disk says nothing about the file.
        if (!fetcher.matches(file, folder.whole(file))) throw ModelFileException("${file.name} is damaged on the phone")
        val reason = "fails its selftest on this phone: ${result.failures.joinToString("; ")}"
        verdict.fail(reason)
        throw UnsupportedDeviceException("${file.name} $reason")
    }

    private inline fun <R> unlessFailing(work: () -> R): R? =
        try {
            work()
        } catch (failure: PteroException) {
            if (failure is InvalidOptionException) throw failure
            null
        }
}
