package dev.ptero

import dev.ptero.CatalogServer.Companion.CATALOG
import dev.ptero.CatalogServer.Companion.NPU
import dev.ptero.CatalogServer.Companion.TWIN
import kotlinx.coroutines.Job
import kotlinx.coroutines.launch
import kotlinx.coroutines.runBlocking
import org.junit.After
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File
import java.nio.file.Files
import java.util.concurrent.CancellationException
import java.util.concurrent.CompletableFuture
import java.util.concurrent.CountDownLatch

/** With `m.pte`, which the emulator can load, its twin, and an older model `old.cpu.pte` with a context of 64. */
class RemoteModelTest {
    private val npu = File("m.pte").readBytes()
    private val twin = File("m.cpu.pte").readBytes()
    private val old = File("old.cpu.pte").readBytes()
    private val server = CatalogServer().apply { publish(npu, twin) }
    private val folder = Files.createTempDirectory(File(".").toPath(), "app").toFile()
    private val remote = RemoteModel(server.url, folder).chip(Chip.named("SM8650"))
    private val steps = mutableSetOf<Step>()

    @After
    fun stop() = server.close()

    private fun load(model: RemoteModel = remote): Delivered<Model> {
        steps.clear()
        val listener =
            ProgressListener {
                steps.add(it.step)
                true
            }
        val delivered = model.openBlocking(Model::load, listener)
        return delivered.apply { use { assertEquals(2, value.complete("the cat", TWO_TOKENS).tokenIds.size) } }
    }

    private fun stored(ending: String) = folder.walk().filter { it.name.endsWith(ending) }.toList()

    private fun installOld() {
        server.publish(null, old)
        load()
        server.publish(npu, twin)
    }

    private inline fun <reified T : PteroException> assertKeepsOld(
        says: String,
        model: RemoteModel = remote,
    ) {
        val delivered = load(model)
        val failure = delivered.updateFailure
        assertTrue("$failure", failure is T && says in failure.message.orEmpty())
        assertEquals(OLD_CONTEXT, delivered.value.contextLength)
    }

    private fun assertUpdates() {
        val delivered = load()
        assertEquals(Backend.EMULATOR to null, delivered.value.backend to delivered.updateFailure)
        assertEquals(listOf(npu.size.toLong()), stored(".pte").map { it.length() })
    }

    /** Its hash is right in the catalog, and its own checksums are not. */
    private fun damaged(file: ByteArray) = file.copyOf().also { it[it.size / 2] = (it[it.size / 2] + 1).toByte() }

    private fun dieAt(step: String) {
        val java = File(System.getProperty("java.home"), "bin/java").path
        val libraries = "-Djava.library.path=${System.getProperty("java.library.path")}"
        val command = listOf(java, "-XX:TieredStopAtLevel=1", libraries, "-cp", System.getProperty("java.class.path"))
        val app = ProcessBuilder(command + listOf(DyingApp::class.java.name, server.url, folder.path, step))
        assertEquals(step, DyingApp.STATUS, app.inheritIO().start().waitFor())
    }

    @Test
    fun oneCallAnswersAndLaterOnesNeedNoDownloadNoSelftestAndNoServer() {
        val answer = runBlocking { remote.answer("the cat", TWO_TOKENS) { steps.add(it.step) } }
        assertEquals(2, answer.tokenIds.size)
        assertEquals(Step.entries - Step.WAIT, steps.toList())
        assertNull(load().npuFailure)
        assertEquals(setOf(Step.CATALOG, Step.LOAD, Step.CLEAN_UP), steps)
        assertEquals(listOf(NPU to 0), server.requests)
        load(remote.checkForUpdate(false))
        assertEquals(setOf(Step.LOAD), steps)
        assertTrue(JavaUse.downloads(server.url, File(folder, "java")))
        server.close()
        assertTrue(load().updateFailure is DownloadException)
        remote.remove()
        assertFails<DownloadException>("check the connection") { load() }
    }

    @Test
    fun anotherChipGetsOnlyTheTwinAndIsToldWhy() {
        val warnings = mutableListOf<String>()
        Warnings.listener = WarningListener { warnings.add(it) }
        remote.chip(Chip.named("SM8350")).loadBlocking().use { assertTrue("no file for SM8350" in it.backendReason) }
        Warnings.listener = null
        assertTrue("no file for SM8350" in warnings.single())
        val withoutLibraries = load(remote.options(LoadOptions().qnnLibraries(folder)))
        assertTrue("none of Qualcomm's libraries" in withoutLibraries.npuFailure?.message.orEmpty())
        assertEquals(listOf(TWIN to 0), server.requests)
        // The selftest's result held only for the runtime that it ran on.
        assertTrue(Step.SELFTEST in steps)
    }

    @Test
    fun aCutConnectionIsResumed() {
        installOld()
        server.cutAfter = 0
        assertKeepsOld<DownloadException>("cannot download")
        server.requests.clear()
        server.cutAfter = npu.size / 3 + 1
        assertUpdates()
        assertEquals(List(3) { NPU to it * server.cutAfter }, server.requests)
    }

    @Test
    fun aServerThatIgnoresRangesSendsAllAgain() {
        installOld()
        server.ignoresRanges = true
        server.cutAfter = npu.size / 2
        assertKeepsOld<DownloadException>("cannot download")
        server.requests.clear()
        server.cutAfter = Int.MAX_VALUE
        assertUpdates()
        assertEquals(listOf(NPU to npu.size / 2), server.requests)
    }

    @Test
    fun otherBytesThanTheCatalogsAreNeverLoaded() {
        server.files[NPU] = damaged(npu)
        assertFails<DownloadException>("hash") { load() }
        installOld()
        for ((content, says) in listOf(damaged(npu) to "hash", npu + npu to "longer")) {
            server.files[NPU] = content
            assertKeepsOld<DownloadException>(says)
            assertEquals(emptyList<File>(), stored(".partial"))
        }
        server.files.remove(NPU)
        assertKeepsOld<DownloadException>("404")
    }

    @Test
    fun aFullDiskIsFoundBeforeOrDuringTheDownload() {
        installOld()
        assertKeepsOld<StorageException>("0 MB are free", remote.freeBytes { 1000 })
        assertEquals(emptyList<Any>(), server.requests)
        // Every write to this device fails as on a full disk.
        val catalog = Catalog(String(server.files.getValue(CATALOG)), Chip.named("SM8650"), LoadOptions())
        val partial = Files.createSymbolicLink(remote.folder.partial(catalog.npu!!).toPath(), File("/dev/full").toPath())
        assertKeepsOld<StorageException>("No space left")
        Files.delete(partial)
        assertUpdates()
    }

    @Test
    fun aFailedSelftestFallsBackOnceAndForAll() {
        installOld()
        server.publish(damaged(npu), damaged(twin))
        assertKeepsOld<UnsupportedDeviceException>("fails its selftest")
        server.publish(damaged(npu), twin)
        repeat(2) {
            val delivered = load()
            assertEquals(Backend.CPU to null, delivered.value.backend to delivered.updateFailure)
            assertTrue("$NPU fails its selftest" in delivered.npuFailure?.message.orEmpty())
        }
        assertFalse(Step.SELFTEST in steps)
        assertEquals(listOf(TWIN to 0), server.requests)
        assertEquals(listOf(twin.size.toLong()), stored(".pte").map { it.length() })
    }

    @Test
    fun aKillAtAnyStepLeavesAModelThatWorks() {
        for (step in Step.entries - Step.WAIT) {
            remote.remove()
            installOld()
            dieAt(step.name)
            val offline = load(remote.checkForUpdate(false))
            assertEquals("$step", step != Step.CLEAN_UP, offline.value.contextLength == OLD_CONTEXT)
            assertFalse(Step.CATALOG in steps)
            assertUpdates()
        }
    }

    @Test
    fun aFileThatKilledTheAppIsNotTriedAgain() {
        dieAt("INSIDE")
        repeat(2) { assertTrue("when the app died" in load().npuFailure?.message.orEmpty()) }
        remote.forgetFailures()
        assertEquals(Backend.EMULATOR, load().value.backend)
    }

    @Test
    fun twoCallersShareOneDownload() {
        val isWaiting = CountDownLatch(1)
        var second: CompletableFuture<Model>? = null
        val waiter =
            ProgressListener {
                if (it.step == Step.WAIT) isWaiting.countDown()
                true
            }
        val first =
            remote.loadBlocking {
                if (it.step == Step.DOWNLOAD && second == null) {
                    second = CompletableFuture.supplyAsync { remote.checkForUpdate(true).loadBlocking(waiter) }
                    isWaiting.await()
                }
                true
            }
        for (model in listOf(first, second!!.get())) model.use { assertEquals(Backend.EMULATOR, it.backend) }
        assertEquals(listOf(NPU to 0), server.requests)
    }

    @Test
    fun cancellingKeepsThePartAndADamagedPartOrFileIsFetchedAgain() {
        server.cutAfter = npu.size / 2
        runBlocking {
            launch {
                val job = coroutineContext[Job]!!
                remote.load { if (it.bytes > 0) job.cancel() }
            }
        }
        assertFails<CancellationException>("cancelled") { remote.loadBlocking { it.step != Step.DOWNLOAD } }
        val part = stored(".partial").single()
        part.writeBytes(damaged(part.readBytes()))
        server.cutAfter = Int.MAX_VALUE
        assertUpdates()
        assertEquals(listOf(false, true, false), server.requests.map { it.second > 0 })
        stored(".pte").single().writeBytes(damaged(npu))
        assertUpdates()
    }

    @Test
    fun aCatalogCannotLeadOutOfTheFolderAndAnAppCanFetchByItself() {
        installOld()
        server.publish(null, twin, twinName = "../../escaped.pte")
        assertKeepsOld<ModelFileException>("not the name of a file beside it")
        server.files[CATALOG] = "<html>Sign in to this network</html>".toByteArray()
        assertKeepsOld<ModelFileException>("no catalog")
        assertFails<InvalidOptionException>("no URL") { RemoteModel("m.catalog.json", folder) }
        val secret = assertFails<DownloadException>("404") { load(RemoteModel(server.url + "x?key=secret", folder)) }
        assertFalse("secret" in secret.message.orEmpty())

        server.publish(npu, null)
        val own = Downloader { url, _ -> Download(server.files.getValue(url.substringAfterLast('/')).inputStream(), 0) }
        assertNull(load(RemoteModel("app://models/$CATALOG", folder).chip(Chip.named("SM8650")).downloader(own)).npuFailure)
        assertEquals(emptyList<Any>(), server.requests)
    }

    private companion object {
        const val OLD_CONTEXT = 64
        val TWO_TOKENS = GenerationOptions().maxTokens(2).set("ignore_eos", true)
    }
}
