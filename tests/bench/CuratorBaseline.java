// The Apache Curator baseline of the benchmarks. Usage: CuratorBaseline ADDRESS mutex|rollout.
//
// With `mutex`, it has the input, workload and output of lock_bench.cc, but uses Curator's mutex.
// With `rollout`, each input line "PATH WORKERS LEASES" makes every worker acquire a semaphore
// lease and write its new version. The reply is the elapsed time in nanoseconds.
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.retry.RetryNTimes;

public class CuratorBaseline {
  private final AtomicBoolean isHeld = new AtomicBoolean();
  private final AtomicLong handOffCount = new AtomicLong();
  private final AtomicLong maxWaitNanos = new AtomicLong();
  private volatile Object lastHolder;

  private interface WorkerTask {
    void run(int worker) throws Exception;
  }

  // Returns the nanoseconds from the simultaneous start until the last worker finishes.
  private static long runConcurrently(int workerCount, WorkerTask task)
      throws InterruptedException {
    var startLatch = new CountDownLatch(1);
    var threads = new ArrayList<Thread>();
    for (int index = 0; index < workerCount; index++) {
      int worker = index;
      threads.add(new Thread(() -> {
        try {
          startLatch.await();
          task.run(worker);
        } catch (Exception error) {
          error.printStackTrace();
          Runtime.getRuntime().halt(1);
        }
      }));
    }
    threads.forEach(Thread::start);
    long startNanos = System.nanoTime();
    startLatch.countDown();
    for (var thread : threads) thread.join();
    return System.nanoTime() - startNanos;
  }

  private String measureMutex(List<CuratorFramework> sessions, String path, int durationMillis)
      throws Exception {
    sessions.get(0).create().creatingParentsIfNeeded().forPath(path);
    var deadlineNanos = new AtomicLong();
    long elapsedNanos = runConcurrently(sessions.size(), worker -> {
      var mutex = new InterProcessMutex(sessions.get(worker), path);
      deadlineNanos.compareAndSet(0, System.nanoTime() + durationMillis * 1_000_000L);
      for (long requestNanos; (requestNanos = System.nanoTime()) < deadlineNanos.get(); ) {
        mutex.acquire();
        if (isHeld.getAndSet(true)) throw new IllegalStateException("two holders at once");
        maxWaitNanos.accumulateAndGet(System.nanoTime() - requestNanos, Math::max);
        if (lastHolder != mutex) handOffCount.incrementAndGet();
        lastHolder = mutex;
        isHeld.set(false);
        mutex.release();
      }
    });
    return handOffCount + " " + elapsedNanos + " " + maxWaitNanos;
  }

  private static long measureRollout(List<CuratorFramework> sessions, String path, int leaseCount)
      throws Exception {
    var createBuilder = sessions.get(0).create().creatingParentsIfNeeded();
    createBuilder.forPath(path + "/locks");
    createBuilder.forPath(path + "/leases");
    for (int worker = 0; worker < sessions.size(); worker++) {
      createBuilder.forPath(path + "/versions/" + worker, new byte[] {1});
    }
    var holderCount = new AtomicInteger();
    return runConcurrently(sessions.size(), worker -> {
      var lease = new InterProcessSemaphoreV2(sessions.get(worker), path, leaseCount).acquire();
      if (holderCount.incrementAndGet() > leaseCount) {
        throw new IllegalStateException("too many holders");
      }
      sessions.get(worker).setData().forPath(path + "/versions/" + worker, new byte[] {2});
      holderCount.decrementAndGet();
      lease.close();
    });
  }

  private static CuratorFramework connect(String address) throws InterruptedException {
    var session = CuratorFrameworkFactory.builder().connectString(address).sessionTimeoutMs(60_000)
        .ensembleTracker(false).retryPolicy(new RetryNTimes(3, 100)).build();
    session.start();
    session.blockUntilConnected();
    return session;
  }

  public static void main(String[] arguments) throws Exception {
    var sessions = new ArrayList<CuratorFramework>();
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      String[] fields = line.split(" ");
      int workerCount = Integer.parseInt(fields[1]);
      while (sessions.size() < workerCount) sessions.add(connect(arguments[0]));
      var activeSessions = sessions.subList(0, workerCount);
      int leasesOrMillis = Integer.parseInt(fields[2]);
      System.out.println(arguments[1].equals("rollout")
          ? measureRollout(activeSessions, fields[0], leasesOrMillis)
          : new CuratorBaseline().measureMutex(activeSessions, fields[0], leasesOrMillis));
    }
    Runtime.getRuntime().halt(0);
  }
}
