package dev.ptero

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.isActive
import kotlinx.coroutines.withContext
import java.io.File
import java.io.IOException

/**
 * A model that is published as a catalog, with its files beside it.
 *
 * Loading picks the file for this phone, downloads and checks it, tests it once, and falls back to the twin if it must. A model
 * that has passed stays until a newer one has, so later loads also work with no network.
 */
public class RemoteModel private constructor(
    private val catalogUrl: String,
    private val parent: File,
    private val settings: Settings,
) {
    /** The model is kept in a folder of its own within [folder], such as the app's `noBackupFilesDir`. */
    public constructor(catalogUrl: String, folder: File) : this(catalogUrl, folder, Settings(catalogUrl, Device.chip))

    private data class Settings(
        val name: String,
        val chip: Chip?,
        val options: LoadOptions = LoadOptions(),
        val downloader: Downloader = HttpDownloader(),
        val checkForUpdate: Boolean = true,
        val freeBytes: (File) -> Long = { it.usableSpace },
    )

    internal val folder = ModelFolder(File(parent, "ptero-" + shortHash(settings.name)))

    init {
        parseUrl(catalogUrl)
    }

    private fun with(changed: Settings) = RemoteModel(catalogUrl, parent, changed)

    /** Makes catalogs at different URLs updates of one model. By default, each URL is a model of its own. */
    public fun named(name: String): RemoteModel = with(settings.copy(name = name))

    /** The NPU's file and the twin each get those that concern them. */
    public fun options(options: LoadOptions): RemoteModel = with(settings.copy(options = options))

    public fun downloader(downloader: Downloader): RemoteModel = with(settings.copy(downloader = downloader))

    /** Picks for this chip, and not for [Device.chip]. With null, the twin is taken. */
    public fun chip(chip: Chip?): RemoteModel = with(settings.copy(chip = chip))

    /** With `false`, the network is used only if no model on the phone loads. By default, every load asks for the catalog. */
    public fun checkForUpdate(enabled: Boolean): RemoteModel = with(settings.copy(checkForUpdate = enabled))

    internal fun freeBytes(measure: (File) -> Long): RemoteModel = with(settings.copy(freeBytes = measure))

    /** Loads the model, answers one question, and closes it again. */
    public suspend fun answer(
        question: String,
        options: GenerationOptions = GenerationOptions(),
        onProgress: (Progress) -> Unit = {},
    ): Answer =
        load(onProgress).use { model ->
            withContext(Dispatchers.IO) {
                val conversation = model.conversation()
                conversation.stream(question, options).collect {}
                checkNotNull(conversation.lastAnswer)
            }
        }

    /** Loads a language model. [Model.backendReason] says why the twin runs, if it does. Cancelling keeps what has been downloaded. */
    public suspend fun load(onProgress: (Progress) -> Unit = {}): Model = cancellable(onProgress) { loadBlocking(it) }

    /** Loads a model of any kind. */
    public suspend fun <T : AutoCloseable> open(
        loader: Loader<T>,
        onProgress: (Progress) -> Unit = {},
    ): Delivered<T> = cancellable(onProgress) { openBlocking(loader, it) }

    /** Like [load], for Java. Keep it off the main thread. */
    @JvmOverloads
    public fun loadBlocking(listener: ProgressListener = ProgressListener { true }): Model =
        deliver(listener) { file, options, npuFailure -> Model.load(file, options, npuFailure) }.value

    /** Like [open], for Java. */
    @JvmOverloads
    public fun <T : AutoCloseable> openBlocking(
        loader: Loader<T>,
        listener: ProgressListener = ProgressListener { true },
    ): Delivered<T> = deliver(listener) { file, options, _ -> loader.load(file, options) }

    /** Lets the next load try the files again that failed their selftest, or were loading when the app died. */
    public fun forgetFailures(): Unit = storing { folder.exclusively({}) { folder.forgetFailures() } }

    /** Removes the model from the phone. Close it first. */
    public fun remove(): Unit =
        storing {
            folder.exclusively({}) {
                folder.installed = null
                folder.keepOnly(emptyList())
            }
        }

    private fun <T : AutoCloseable> deliver(
        listener: ProgressListener,
        load: (File, LoadOptions, PteroException?) -> T,
    ): Delivered<T> {
        val fetcher = Fetcher(catalogUrl, folder, settings.downloader, listener, settings.freeBytes)
        val delivery = Delivery(folder, fetcher, settings.chip, settings.options, listener, load)
        return storing { folder.exclusively({ listener.report(Step.WAIT) }) { delivery.run(settings.checkForUpdate) } }
    }

    /** A model that is ready just as its caller is cancelled is closed, as nobody else could. */
    private suspend fun <T : AutoCloseable> cancellable(
        onProgress: (Progress) -> Unit,
        work: (ProgressListener) -> T,
    ): T {
        var loaded: T? = null
        try {
            return withContext(Dispatchers.IO) {
                val listener =
                    ProgressListener {
                        onProgress(it)
                        isActive
                    }
                work(listener).also { loaded = it }
            }
        } catch (failure: Throwable) {
            loaded?.close()
            throw failure
        }
    }
}

/** Gives a failure of the disk its type. */
internal inline fun <T> storing(work: () -> T): T =
    try {
        work()
    } catch (error: IOException) {
        throw StorageException("cannot keep the model's files: $error").apply { initCause(error) }
    }
